"""How an extraction can end."""

import enum


class Status(enum.StrEnum):
    """The outcome of an extraction. `Result.message` gives the details and the remedy."""

    RECOVERED = "recovered"
    UNCONFIRMED = "unconfirmed"
    WRONG_MODEL = "wrong_model"
    INSUFFICIENT_PRECISION = "insufficient_precision"
    TOO_MANY_HEADS = "too_many_heads"
    TOO_FEW_HEADS = "too_few_heads"
    UNEXPECTED_BIASES = "unexpected_biases"
    NOT_ATTENTION = "not_attention"
    UNEXPLAINED_RESIDUAL = "unexplained_residual"
    NON_FINITE_ANSWER = "non_finite_answer"
    WRONG_SHAPE = "wrong_shape"
    BUDGET_SPENT = "budget_spent"
    LIMIT_EXCEEDED = "limit_exceeded"
    HIDDEN_HEAD = "hidden_head"
    NOT_RELU = "not_relu"


class Failure(RuntimeError):
    """Ends an extraction early. The driver turns it into a `Result`."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
