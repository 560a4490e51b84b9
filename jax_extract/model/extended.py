"""Attention as it is shipped: behind a norm, and with scores that depend on position."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from jax_extract.common import limits
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored, Parameters
from jax_extract.model.norm import NORM_NAMES, Norm
from jax_extract.model.positions import Positions
from jax_extract.numerics.arithmetic import to_float

_AXES = {
    "keys": "hdk",
    "queries": "hkD",
    "values": "hdr",
    "out": "hrm",
    "skip": "dm",
    "offset": "m",
    "angles": "hp",
    "key_bias": "hk",
    "table": "ht",
    "slope": "h",
}
"""The arrays of a saved model. Axes with the same letter have the same length."""


class _Static(NamedTuple):
    scalar: bool
    norm: Norm | None
    digits: None = None
    final: str | None = None


class ExtendedAttention(Attention):
    """With n_i = norm(x_i), q the last of them, and Δ_i the distance from token i to the last:

        f(X) = offset + skip·x_N + Σ_h Σ_i softmax_i(n_i·(W_h(Δ_i) q + w_h(Δ_i)) + c_h(Δ_i, q)) n_i·v_h

    `W` and `w` are those of Δ = 0, and `positions` gives the rest. The model is held as float64
    factors, and takes raw tokens.
    """  # noqa: E501

    kind = "extended attention"
    array_names = tuple(_AXES)
    setting_names: ClassVar[tuple[str, ...]] = ("norm", "epsilon", "window", "scalar")
    format_version = 2

    def __init__(
        self,
        *,
        norm: str | None = None,
        epsilon: float = 0.0,
        window: int | None = None,
        scalar: bool = False,
        digits: None = None,
        **arrays: Any,
    ) -> None:
        """From what `arrays` and `settings` give."""
        if norm not in (None, *NORM_NAMES) or not 0 <= epsilon < math.inf or digits is not None:
            raise ValueError(f"there is no model with {norm=}, {epsilon=} and {digits=}")
        if window is not None:
            limits.whole_number("window", window)
        a = {name: np.array(to_float(arrays[name])) for name in _AXES}
        _require_shapes(a, scalar)
        scoring, values = Factored(a["keys"], a["queries"]), Factored(a["values"], a["out"])
        positions = Positions._make([*map(a.get, Positions._fields[:-1]), window or math.inf])
        vars(self).update(
            _leaves=(Parameters(scoring, values, a["skip"], a["offset"]), positions),
            _static=_Static(scalar, None if norm is None else Norm(norm, epsilon)),
        )

    @property
    def parameters(self) -> Parameters:
        return self._leaves[0]

    @property
    def normalisation(self) -> Norm | None:
        return self._static.norm

    @property
    def positions(self) -> Positions | None:
        return self._leaves[1] if self._leaves[1].kinds() else None

    def with_parameters(self, scalar: bool | None = None, **changes: Any) -> Self:
        static = self._static if scalar is None else self._static._replace(scalar=scalar)
        return self._assemble((self.parameters._replace(**changes), self._leaves[1]), static)

    def of_heads(self, heads: Any) -> Self:
        parameters = super().of_heads(heads).parameters
        return self._assemble((parameters, self._leaves[1].of_heads(heads)), self._static)

    def __repr__(self) -> str:
        return f"ExtendedAttention({self.describe()})"

    def describe(self) -> str:
        behind = [f"behind {self._norm_in_words()}"] if self.normalisation else []
        kinds = self._leaves[1].kinds()
        return ", ".join(
            [super().describe(), *behind, *([f"with {' and '.join(kinds)}"] if kinds else [])]
        )

    def arrays(self) -> dict[str, np.ndarray]:
        (scoring, values, skip, offset), positions = self._leaves
        every = (*scoring, *values, skip, offset, *positions[:-1])
        return dict(zip(_AXES, map(np.asarray, every), strict=True))

    def settings(self) -> dict[str, Any]:
        window = self._leaves[1].window
        return {
            "norm": self.norm,
            "epsilon": self.normalisation.epsilon if self.normalisation else 0.0,
            "window": None if window == math.inf else int(window),
            "scalar": self._static.scalar,
        }

    def rescaled(self, units: np.ndarray) -> Self:
        if self.normalisation:
            raise ValueError("units do not pass through a norm")
        return super().rescaled(units)

    def mean_tokens(self, X: Any) -> Any:
        return formula.mean_tokens(
            self.parameters.scoring, self.normalised(X), positions=self._leaves[1]
        )

    def _norm_in_words(self) -> str:
        return self._static.norm.describe()

    def _evaluate(self, X: Any) -> Any:
        parameters, positions = self._leaves
        return self._as_declared(formula.apply(parameters, X, 0.0, self.normalisation, positions))


def assembled(
    parameters: Parameters, norm: Norm | None, positions: Positions | None, scalar: bool = False
) -> Attention:
    """The plainest kind of model that holds these parts, whose matrices must be factored."""
    if norm is None and not (positions and positions.kinds()):
        return Attention.from_parameters(parameters, scalar)
    scoring = formula.in_pairs(parameters.scoring)
    idle = Positions.none(*scoring.right.shape[:2])
    positions = positions or idle
    if not positions.angles.any():
        positions = positions._replace(angles=idle.angles, key_bias=idle.key_bias)
    leaves = parameters._replace(scoring=scoring), positions
    return ExtendedAttention._assemble(leaves, _Static(scalar, norm))


def _require_shapes(arrays: dict[str, np.ndarray], scalar: bool) -> None:
    sizes = {"m": 1} if scalar else {}
    for name, axes in _AXES.items():
        shape = arrays[name].shape
        if len(shape) != len(axes) or shape != tuple(map(sizes.setdefault, axes, shape)):
            raise ValueError(f"{name} has shape {shape}, which does not fit the other arrays")
    if sizes["D"] != sizes["d"] + 1 or sizes["k"] != 2 * sizes["p"] or not sizes["t"]:
        raise ValueError("the keys, queries, angles and table do not fit together")
