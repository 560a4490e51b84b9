"""Random small black boxes in NumPy: inside the model, rough, and just outside it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import jax_extract as jx
from benchmarks.targets import HARD, arrays_of
from jax_extract.model.canonical import replace

CLEAR = 1e4
"""A feature is above the noise if it is this many times the dtype's rounding."""

CLOSEST = 1e-5
"""The least gap between heads that the manual promises to part."""


@dataclasses.dataclass(frozen=True)
class Case:
    """Attributes:
    function: The black box without its noise, in float64. A recovered model is judged against it.
    sizes: The natural size of each coordinate of a token.
    faintest: The relative size of the smallest thing to be found.
    gap: The distance between the two closest heads, if they were put close.
    """

    truth: jx.Attention
    sizes: np.ndarray
    dtype: str
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    spoil: Callable[[np.ndarray], np.ndarray] = lambda answers: answers
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    faintest: float = 1.0
    gap: float = 1.0

    @property
    def above_noise(self) -> bool:
        return self.faintest >= CLEAR * np.finfo(self.dtype).eps / 2 and self.gap >= CLOSEST

    def function(self, X: np.ndarray) -> np.ndarray:
        return layer(self.truth, X, **self.changes)

    def oracle(self) -> jx.Oracle:
        return jx.Oracle.from_batched(
            lambda X: self.spoil(self.function(X)),
            width=self.truth.width,
            dtype=self.dtype,
            outputs=self.truth.outputs,
            **self.options,
        )

    def extract(self, seed: int) -> jx.Result:
        return jx.extract(self.oracle(), seed=seed, throw=False)

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def typical_answer(self) -> float:
        X = self.sizes * np.random.default_rng(0).normal(size=(64, 3, self.truth.width))
        return float(np.std(layer(self.truth, X)))


def layer(
    model: jx.Attention,
    X: np.ndarray,
    tokens: Callable[[np.ndarray], np.ndarray] = lambda X: X,
    scores: Callable[[np.ndarray], np.ndarray] = lambda scores: scores,
    sink: float = -np.inf,
    answers: Callable[[np.ndarray], np.ndarray] = lambda answers: answers,
) -> np.ndarray:
    """The defining formula in X's dtype, with a hook at each stage."""
    W, w, v, skip, offset = (a.astype(X.dtype) for a in arrays_of(model).values())
    X = tokens(X)
    found = scores((np.einsum("hde,be->bhd", W, X[:, -1]) + w) @ X.swapaxes(1, 2))
    top = np.maximum(found.max(axis=2, keepdims=True), sink)
    weights = np.exp(found - top)
    weights /= weights.sum(axis=2, keepdims=True) + np.exp(sink - top)
    return answers(offset + X[:, -1] @ skip + np.tensordot(weights @ X, v, axes=2))


def between(rng: np.random.Generator, low: float, high: float, *shape: int) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), shape or None))


def plain(rng: np.random.Generator, narrowest: int = 1, fewest: int = 1) -> Case:
    """Width up to 12, up to 5 heads of any rank, weights over six decades, biases or none."""
    width = int(between(rng, narrowest, 13))
    # Heads of width 1 are all proportional, and more than two are then nearly always close.
    heads = int(rng.integers(fewest, 6 if width > 1 else 3))
    size, value = between(rng, 0.03, 30), between(rng, 1e-3, 1e3)
    factors = (rng.normal(size=(2, width, rng.integers(1, width + 1))) for _ in range(heads))
    W = np.stack([K @ Q.T / np.linalg.norm(K @ Q.T) for K, Q in factors])
    W *= between(rng, 0.5, 2, heads, 1, 1) / size**2
    v = value * rng.normal(size=(heads, width)) / width**0.5
    biases = {
        "w": rng.normal(size=(heads, width)) / (2 * size * width**0.5),
        "skip": value * rng.normal(size=width) / width**0.5,
        "offset": value * size * rng.normal(),
    }
    truth = jx.Attention(W, v, **(biases if rng.random() < 0.5 else {}))
    case = Case(truth, np.full(width, size), str(rng.choice(["float32", "float64"])))
    pairs = itertools.combinations(truth.scoring, 2)
    gap = min((np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs), default=1)
    # Close heads part at second order in their gap; at width 1, with nothing else to differ in,
    # third.
    faintest = min(gap ** (2 if width > 1 else 3), *np.linalg.norm(v, axis=1) / value)
    return case.but(gap=gap, faintest=faintest)


def outliers(rng: np.random.Generator) -> Case:
    """One or two coordinates whose weights are 1e2 to 1e4 times larger, or smaller."""
    case = plain(rng, narrowest=3)
    model, s = case.truth, np.ones(case.truth.width)
    s[: rng.integers(1, 3)] = between(rng, 1e2, 1e4) ** rng.choice([1, 1, -1])
    scored = replace(model, W=model.W * np.outer(s, s), w=model.w * s)
    if rng.random() < 0.5:
        return case.but(truth=model.rescaled(s), sizes=case.sizes / s)
    return case.but(truth=scored, sizes=case.sizes / s, faintest=min(case.faintest, s.min()))


def close_heads(rng: np.random.Generator) -> Case:
    case, gap = plain(rng, narrowest=2, fewest=2), between(rng, 1e-6, 1e-1)
    W, w = case.truth.W.copy(), case.truth.w.copy()
    W[1], w[1] = W[0] + gap * W[1], w[0] + gap * w[1]
    return case.but(
        truth=replace(case.truth, W=W, w=w), gap=gap, faintest=min(case.faintest, gap**2)
    )


def weak_head(rng: np.random.Generator) -> Case:
    case, factor = plain(rng, narrowest=2, fewest=2), between(rng, 1e-4, 1e-1)
    factors = np.append(factor, np.ones(case.truth.heads - 1))[:, None]
    model = case.truth
    changes = {"W": model.W * factors[:, None], "w": model.w * factors}
    weak = replace(model, **(changes if rng.random() < 0.5 else {"v": model.v * factors}))
    return case.but(truth=weak, faintest=factor * case.faintest)


def degenerate(rng: np.random.Generator) -> Case:
    case = plain(rng, narrowest=2, fewest=2)
    return case.but(truth=list(HARD.values())[rng.integers(6, len(HARD))](case.truth))


def several_outputs(rng: np.random.Generator) -> Case:
    case, outputs = plain(rng, narrowest=2), rng.integers(2, 6)
    model = case.truth
    v = np.std(model.v) * rng.normal(size=(*model.v.shape, outputs))
    mixed = {
        name: np.multiply.outer(getattr(model, name), rng.normal(size=outputs))
        for name in ("skip", "offset")
    }
    return case.but(truth=replace(model, v=v, **mixed))


def limited(rng: np.random.Generator) -> Case:
    options = {"max_length": int(rng.integers(3, 9)), "max_batch": int(rng.integers(16, 200))}
    return plain(rng, narrowest=2).but(options=options)


def noisy(rng: np.random.Generator, draw: Callable[[tuple[int, ...]], np.ndarray]) -> Case:
    case, level, relative = plain(rng), between(rng, 1e-8, 3e-2), rng.random() < 0.5
    size = case.typical_answer()
    return case.but(spoil=lambda y: y + level * draw(y.shape) * (abs(y) if relative else size))


def rounded(rng: np.random.Generator) -> Case:
    case = plain(rng)
    step = case.typical_answer() * between(rng, 1e-7, 3e-2)
    return case.but(spoil=lambda y: np.round(y / step) * step)


def capped_and_rough(rng: np.random.Generator) -> Case:
    """Tokens of natural size only, and noise or rounding up to beyond the tolerance."""
    case = several_outputs(rng) if rng.random() < 0.5 else plain(rng)
    step = case.typical_answer() * between(rng, 1e-4, 3e-2)
    spoils = (lambda y: np.round(y / step) * step), (lambda y: y + step * rng.normal(size=y.shape))
    cap = 1.2 * float(np.linalg.norm(case.sizes))
    return case.but(spoil=spoils[rng.integers(2)], options={"max_token_norm": cap})


def clipped(rng: np.random.Generator) -> Case:
    case, factor = plain(rng), between(rng, 1, 1e5)
    stage, size = (
        ("tokens", case.sizes[0]) if rng.random() < 0.5 else ("answers", case.typical_answer())
    )
    return case.but(
        changes={stage: lambda a: np.clip(a, -float(factor * size), float(factor * size))}
    )


def drifting(rng: np.random.Generator) -> Case:
    case, rate, calls = plain(rng), between(rng, 1e-10, 1e-3), itertools.count()
    return case.but(spoil=lambda y: y * (1 + rate * next(calls)))


def windowed(rng: np.random.Generator) -> Case:
    window = int(between(rng, 2, 256))
    return plain(rng).but(changes={"tokens": lambda X: X[:, -window:]})


def top_k(rng: np.random.Generator) -> Case:
    k = int(between(rng, 2, 256))

    def kept(scores: np.ndarray) -> np.ndarray:
        return np.where(scores >= np.sort(scores, axis=2)[..., -k:][..., :1], scores, -np.inf)

    return plain(rng).but(changes={"scores": kept})


def capped_scores(rng: np.random.Generator) -> Case:
    cap = float(between(rng, 5, 100))
    return plain(rng).but(changes={"scores": lambda scores: cap * np.tanh(scores / cap)})


def with_sink(rng: np.random.Generator) -> Case:
    return plain(rng).but(changes={"sink": float(rng.uniform(-12, 2))})


def nonlinear(rng: np.random.Generator) -> Case:
    case = plain(rng)
    size, bend = case.typical_answer(), rng.choice([np.tanh, np.sin, np.square, np.abs])
    return case.but(changes={"answers": lambda y: y + 1e-4 * size * bend(y / size)})


KINDS: dict[str, dict[str, Callable[[np.random.Generator], Case]]] = {
    "inside": {
        "any rank and scale": plain,
        "outlier dimensions": outliers,
        "close heads": close_heads,
        "a weak head": weak_head,
        "degenerate heads": degenerate,
        "several outputs": several_outputs,
        "max_length and max_batch": limited,
    },
    "rough": {
        "normal noise": lambda rng: noisy(rng, rng.standard_normal),
        "heavy tails": lambda rng: noisy(rng, lambda shape: rng.standard_t(1.5, shape)),
        "rounding": rounded,
        "capped tokens too": capped_and_rough,
        "clipping": clipped,
        "drift": drifting,
    },
    "outside": {
        "a window": windowed,
        "top-k": top_k,
        "capped scores": capped_scores,
        "a sink": with_sink,
        "a 1e-4 nonlinearity": nonlinear,
    },
}
