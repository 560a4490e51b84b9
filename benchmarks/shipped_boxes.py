"""Random small sub-layers in NumPy, with norms and positions, and vector or scalar answers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.boxes import Case, between
from benchmarks.sublayers import NORMS, random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model.canonical import read_out
from jax_extract_models import Buckets, Rotary, SubLayer
from jax_extract_models.positions import alibi_slopes


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShippedCase(Case):
    layer: SubLayer
    params: dict[str, Any]
    with_parts: Any = None  # The truth with any hook that unmixing can read, which `truth` lacks.

    def as_part(self, params: dict[str, Any], **options: Any) -> "ShippedCase":
        """The same case, whose hook is the part that these options and parameters give a layer."""
        return self.but(with_parts=folded(self.layer.clone(**options), self.params | params))

    def function(self, X: np.ndarray) -> np.ndarray:
        found = sublayer(self.layer, self.params, X, **self.changes)
        return found if self.truth.outputs else found[:, 0]

    def typical_answer(self) -> float:
        X = self.sizes * np.random.default_rng(0).normal(size=(64, 3, self.truth.width))
        return float(np.std(self.function(X)))


def sublayer(
    layer: SubLayer,
    params: dict[str, Any],
    X: np.ndarray,
    tokens: Callable[[np.ndarray], np.ndarray] = lambda X: X,
    vectors: Callable[[np.ndarray], np.ndarray] = lambda vectors: vectors,
    scores: Callable[[np.ndarray], np.ndarray] = lambda scores: scores,
    sink: float = -np.inf,
    answers: Callable[[np.ndarray], np.ndarray] = lambda answers: answers,
) -> np.ndarray:
    """The layer's definition in at least float32, with a hook at each stage."""
    dtype = np.promote_types(X.dtype, np.float32)
    raw = X = tokens(X.astype(dtype))
    if layer.norm:
        X = X - X.mean(axis=2, keepdims=True) * (layer.norm == "layer")
        X = X / np.sqrt(np.mean(X**2, axis=2, keepdims=True) + layer.epsilon)
        X = (X * params["norm"]["scale"] + params["norm"].get("bias", 0)).astype(dtype)

    def project(name: str, x: np.ndarray, axes: int = 1) -> np.ndarray:
        kernel, bias = (params[name][part].astype(dtype) for part in ("kernel", "bias"))
        return np.tensordot(x, kernel, axes) + bias

    distances = np.arange(X.shape[1])[::-1]
    Q, K, V = vectors(project("query", X[:, -1:])), vectors(project("key", X)), project("value", X)
    if layer.rotary:
        (a, b), turns = layer.rotary.pairs, np.outer(distances, layer.rotary.angles)[:, None]
        pairs = (K[..., a] + 1j * K[..., b]) * np.exp(-1j * turns)
        K[..., a], K[..., b] = pairs.real, pairs.imag
    K, V = (each.repeat(layer.heads // K.shape[2], axis=2) for each in (K, V))
    found = scores(np.vecdot(Q, K).swapaxes(1, 2) / layer.head_size**0.5)
    if layer.alibi:
        found -= layer.alibi_scale * np.outer(alibi_slopes(layer.heads), distances)
    if layer.buckets:
        found += params["relative_bias"][layer.buckets.of(distances)].T
    found[..., distances >= (layer.window or np.inf)] = -np.inf
    top = np.maximum(found.max(axis=2, keepdims=True), sink)
    weights = np.exp(found - top)
    weights /= weights.sum(axis=2, keepdims=True) + np.exp(sink - top)
    output = project("out", (weights[:, :, None] @ V.swapaxes(1, 2))[:, :, 0], 2)
    return answers(output + raw[:, -1] if layer.residual else output)


def shipped(rng: np.random.Generator, edit: Callable[[dict[str, Any]], Any] = dict) -> ShippedCase:
    """Width 12 to 32, up to 4 heads of size 3 to 12, any norm, and any mixture of positions."""
    width, heads = int(rng.integers(12, 33)), int(rng.integers(1, 5))
    size, residual = int(rng.integers(3, 13)), bool(rng.random() < 0.3)
    options: dict[str, Any] = {
        "head_size": size,
        "key_heads": int(rng.choice([n for n in (1, 2, heads, heads) if heads % n == 0])),
        "out_features": width if residual else int(rng.integers(12, 41)),
        "epsilon": float(rng.choice([0, 1e-12, 1e-6, 1e-5, 1e-2])),
        "residual": residual,
        "alibi": bool(rng.random() < 0.15),
    }
    if rng.random() < 0.5:
        angles = between(rng, 1e-4, 3, rng.integers(1, size // 2 + 1))
        options["rotary"] = Rotary(tuple(angles.tolist()), bool(rng.random() < 0.5))
    if rng.random() < 0.15:
        options["buckets"] = Buckets(int(rng.choice([8, 32])), int(rng.choice([32, 128])))
    if rng.random() < 0.2 and not options["alibi"]:  # ALiBi would fade a window out of sight.
        options["window"] = int(between(rng, 4, 200))
    norm = NORMS[rng.integers(3)]
    layer, params = random_layer(width, heads, int(rng.integers(2**31)), norm, **options)
    edit(params)
    dtype = str(rng.choice(["float32", "float64"]))
    # ALiBi hides far tokens. That leaves itself in plain sight, and not what else those would show.
    hidden = layer.alibi and (layer.rotary or layer.buckets)
    faintest = float(np.exp(-128 * alibi_slopes(heads).max())) if hidden else 1.0
    return ShippedCase(
        folded(layer, params), np.ones(width), dtype, faintest=faintest, layer=layer, params=params
    )


def uneven_heads(rng: np.random.Generator) -> Case:
    """One head up to 5 times sharper or 30 times softer, or with values up to 100 times weaker."""
    sharper, weaker = between(rng, 0.03, 5), between(rng, 0.01, 1)

    def edit(params: dict[str, Any]) -> None:
        for array in params["query"].values():
            array[..., 0, :] *= sharper
        params["out"]["kernel"][-1] *= weaker

    case = shipped(rng, edit)
    return case.but(faintest=case.faintest * weaker * min(sharper, 1 / sharper))


def limited(rng: np.random.Generator) -> Case:
    case = shipped(rng)
    options = {"max_length": int(between(rng, 3, 300)), "max_batch": int(rng.integers(64, 400))}
    return case.but(options=options | {"max_token_norm": 2.5 * case.truth.width**0.5})


def noisy(rng: np.random.Generator) -> Case:
    case, level = shipped(rng), between(rng, 1e-8, 1e-2)
    size, freedom = case.typical_answer(), rng.choice([1.5, 100])
    return case.but(spoil=lambda y: y + level * size * rng.standard_t(freedom, y.shape))


def half_precision(rng: np.random.Generator) -> Case:
    dtype = np.dtype(rng.choice([np.float16, ml_dtypes.bfloat16]))
    return shipped(rng).but(dtype=dtype.name, spoil=lambda y: y.astype(dtype))


def odd_scores(rng: np.random.Generator) -> Case:
    """Capped scores, top-k, a sink, or normalised queries and keys."""
    cap, k = float(between(rng, 5, 100)), int(between(rng, 2, 256))
    sink = float(rng.uniform(-12, 2))
    case = shipped(rng)
    sinks = {"sink_scores": np.full(case.layer.heads, sink)}
    gains = {name: {"scale": np.ones(case.layer.head_size)} for name in ("query_norm", "key_norm")}
    cases = [
        case.but(changes={"scores": lambda s: cap * np.tanh(s / cap)}).as_part({}, score_cap=cap),
        case.but(changes={"scores": lambda s: np.where(s >= _kth(s, k), s, -1e30)}),
        case.but(changes={"sink": sink}).as_part(sinks, sinks=True),
        case.but(changes={"vectors": _rms_norm}).as_part(gains, qk_norm="head", qk_epsilon=0.0),
    ]
    return cases[rng.integers(len(cases))]


def _kth(scores: np.ndarray, k: int) -> np.ndarray:
    return np.sort(scores, axis=2)[..., -k:][..., :1]


def _rms_norm(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.mean(vectors**2, axis=-1, keepdims=True))


def odd_surroundings(rng: np.random.Generator) -> Case:
    """A nonlinearity or a norm after the layer, or absolute positions before it."""
    case, share = shipped(rng), between(rng, 1e-4, 1)
    table = share * rng.normal(size=(512, case.truth.width))
    changes: list[dict[str, Any]] = [
        {"answers": lambda y: y + share * np.maximum(y, 0)},
        {"answers": _rms_norm},
        {"tokens": lambda X: X + table[: X.shape[1]].astype(X.dtype)},
    ]
    gains = {"norm_after": {"scale": np.ones(case.truth.outputs or 1)}}
    case = case.as_part(gains, norm_after="rms", epsilon_after=0.0, post_norm=True)
    return case.but(changes=changes[rng.integers(len(changes))])


def one_number(draw: Callable[[np.random.Generator], Case]) -> Callable[..., Case]:
    """Only the first output, of a layer with room for isolation by value."""

    def first_output(rng: np.random.Generator) -> Case:
        while (truth := (case := draw(rng)).truth).width < 4 * truth.heads + 8:
            pass
        return case.but(truth=read_out(truth, np.eye(truth.outputs or 1)[0]))

    return first_output


KINDS: dict[str, dict[str, Callable[[np.random.Generator], Case]]] = {
    "inside": {
        "any norm and positions": shipped,
        "the same, with uneven heads": uneven_heads,
        "the same, with limits": limited,
        "one number, any norm and positions": one_number(shipped),
        "one number, uneven heads": one_number(uneven_heads),
        "one number, with limits": one_number(limited),
    },
    "rough": {
        "vectors with noise": noisy,
        "vectors in 16 bits": half_precision,
        "one number behind a norm, with noise": one_number(noisy),
    },
    "outside": {
        "vectors, odd scores": odd_scores,
        "vectors, odd surroundings": odd_surroundings,
        "one number, odd scores": one_number(odd_scores),
        "one number, odd surroundings": one_number(odd_surroundings),
    },
}
