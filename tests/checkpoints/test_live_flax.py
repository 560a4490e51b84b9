"""`from_flax` against the module's own call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_extract as jx
from benchmarks.targets import flax_truth

# As long as the wrapper's own probes, so that a call of the oracle compiles nothing more.
X = np.random.default_rng(0).normal(size=(3, 3, 6))
W = np.random.default_rng(1).normal(size=(6, 6)).astype("float32")


class Function(linen.Module):
    fn: object

    def __call__(self, X):
        return self.fn(self, X)


def answers_of(module, variables=None, **options):
    return jx.Oracle.from_flax(module, variables, **{"width": 6, "readout": "all"} | options)(X)


def test_stock_attention_runs_without_its_dropout(weights):
    module = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5)
    readout = np.arange(6.0)
    found = answers_of(module, {"params": weights}, readout=readout)
    np.testing.assert_allclose(found, flax_truth(weights, readout)(X), atol=1e-12)


def test_stock_nnx_attention_is_told_not_to_decode_and_is_not_changed(weights):
    module = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 6, rngs=nnx.Rngs(0)))
    nnx.update(module, weights)
    found = answers_of(module, readout=2, batched=False)
    assert module.decode is None
    np.testing.assert_allclose(found, flax_truth(weights, np.eye(6)[2])(X), atol=1e-5)


@pytest.mark.parametrize(
    ("module", "variables", "words"),
    [
        (linen.Dense(2), None, "needs its variables"),
        (nnx.Sequential(), {}, "holds its own variables"),
        (np.sum, {}, "expected a linen or NNX module"),
        (linen.Dense(6, use_bias=False), {"kernel": W[:5]}, r"does not run on \[length, 6\]"),
        (Function(lambda _, X: X.reshape(-1, 2, 3)), {}, r"number or a vector, not \(2, 3\)"),
        (Function(lambda _, X: X @ X.mT), {}, "two axes of positions"),
    ],
)
def test_a_module_that_cannot_be_wrapped_gets_its_cause(module, variables, words):
    with pytest.raises((ValueError, TypeError), match=words):
        answers_of(module, variables, batched=False)


def only_batches(X):
    batch, length, _ = X.shape
    return X.cumsum(1).reshape(batch, length, -1)


def only_one_sequence(X):
    """With a batch axis of 1 it runs and mixes the coordinates, but it takes no larger batch."""
    return X.cumsum(-2) + (X.ndim - 2) * X.reshape(-1, X.shape[-2], 6).squeeze(0)


AXES = {
    "fails without a batch axis": only_batches,
    "gives a column without one": lambda X: X.cumsum(-2)[:, -1],
    "sees no earlier token without one": lambda X: X.cumsum(1),
    "sees no earlier token with one": lambda X: X.cumsum(0),
    "pools the sequence": lambda X: X.sum(0),
    "takes no larger batch": only_one_sequence,
    "mixes a larger batch": lambda X: X.cumsum(-2) + (X.ndim - 2) * X.sum(0),
    "has its positions last": lambda X: X.cumsum(-2).mT,
}


@pytest.mark.parametrize("kind", AXES)
def test_the_axes_are_found_by_experiment(kind):
    module = Function(lambda _, X: AXES[kind](X))
    np.testing.assert_allclose(answers_of(module, {}), X.sum(1), atol=1e-12)


def test_a_module_that_means_two_things_asks_for_its_axes():
    module = Function(lambda _, X: (X * X.sum(1, keepdims=True)).cumsum(-2))
    with pytest.raises(ValueError, match="batched=False or batched=True"):
        answers_of(module, {})
    np.testing.assert_allclose(answers_of(module, {}, batched=True), X.sum(1) ** 2, atol=1e-12)


class Normed(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(6, use_bias=False, use_scale=False, epsilon=0, rngs=None)
        self.is_training = True

    def __call__(self, X, train=True):
        return self.norm(X, use_running_average=not (train or self.is_training)).cumsum(-2)


def test_an_nnx_module_runs_in_evaluation_mode_and_stays_in_training_mode():
    module = Normed()
    np.testing.assert_allclose(answers_of(module, batched=False), X.sum(1), atol=1e-5)
    assert module.is_training
    assert not module.norm.use_running_average
    assert not np.any(module.norm.mean.get_value())


class ByArgument(linen.Module):
    @linen.compact
    def __call__(self, X, train=True):
        return linen.Dropout(0.5, deterministic=not train)(X).cumsum(-2)


class ByAttribute(linen.Module):
    is_training: bool = True

    @linen.compact
    def __call__(self, X):
        return ByArgument()(X, self.is_training)


@pytest.mark.parametrize("module", [ByAttribute(), linen.Sequential([ByArgument()])])
def test_a_linen_module_that_trains_by_default(module):
    np.testing.assert_allclose(answers_of(module, {}, batched=False), X.sum(1), atol=1e-12)


def test_a_part_that_trains_whatever_its_mode_is_named():
    with pytest.raises(ValueError, match=r"still in training mode.*batch statistics"):
        answers_of(nnx.Sequential(Normed()), dtype="float32")
    with pytest.raises(ValueError, match=r"still in training mode.*dropout"):
        answers_of(linen.Sequential([linen.Dropout(0.5, deterministic=False)]), {})


def test_a_module_that_runs_only_in_its_own_precision_is_told_so():
    module = Function(lambda _, X: jax.lax.add(X[-1], jnp.ones(6, "float32")))
    with pytest.raises(ValueError, match='Pass dtype="float32"'):
        answers_of(module, {"unused": W}, batched=False)
    found = answers_of(module, {"unused": W}, batched=False, dtype="float32")
    np.testing.assert_allclose(found, X[:, -1] + 1, atol=1e-6)


def test_constants_keep_their_digits_when_the_weights_lose_theirs():
    module = Function(lambda self, X: jnp.cos(1000 * self.get_variable("tables", "angle")))
    variables = {"params": {"W": W}, "tables": {"angle": np.float32([0.123])}}
    found = answers_of(module, variables, dtype="bfloat16", batched=False)
    np.testing.assert_allclose(found, np.cos(123), rtol=1e-3)


class Block(linen.Module):
    @linen.compact
    def __call__(self, X):
        return linen.Dense(6, use_bias=False, name="attn")(X)


class LanguageModel(linen.Module):
    @linen.compact
    def __call__(self, ids, train):
        X = linen.Dropout(0.5, deterministic=not train)(linen.Embed(6, 6, name="embed")(ids))
        return Block(name="b1")(Block(name="b0")(X))


BLOCKS = {"b0": {"attn": {"kernel": -W}}, "b1": {"attn": {"kernel": W}}}
VARIABLES = {"params": {"embed": {"embedding": W}} | BLOCKS}


@pytest.mark.parametrize(
    ("name", "example"), [("params.b1/attn", None), ("b1", np.zeros((1, 2), int))]
)
def test_a_named_part_of_a_linen_model(name, example):
    found = answers_of(LanguageModel(), VARIABLES, submodule=name, example=example, batched=False)
    np.testing.assert_allclose(found, X[:, -1] @ W, atol=1e-12)


def test_a_part_that_cannot_be_found_says_what_to_give():
    with pytest.raises(ValueError, match="choose from b0/attn, b1/attn"):
        answers_of(LanguageModel(), VARIABLES, submodule="attn")
    with pytest.raises(ValueError, match="give an input as example="):
        answers_of(Function(lambda _, X: X["ids"]), {}, submodule="attn")


class Linear(nnx.Module):
    def __init__(self, kernel):
        self.kernel = nnx.Param(kernel)

    def __call__(self, X):
        return X @ self.kernel


def test_a_named_part_of_an_nnx_model():
    found = answers_of(nnx.Sequential(Linear(-W), Linear(W)), submodule="layers.1", batched=False)
    np.testing.assert_allclose(found, X[:, -1] @ W, atol=1e-12)


def test_nan_is_left_for_the_extraction_to_name():
    module = Function(lambda _, X: X * jnp.nan)
    assert np.isnan(answers_of(module, {}, batched=False)).all()
