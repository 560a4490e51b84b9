"""A recovered model as an ordinary Orbax checkpoint for stock Flax."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_extract.checkpoints.export import balancing, export_folder
from jax_extract.checkpoints.layouts.storage import Weights
from jax_extract.common.status import Status
from jax_extract.disk import files
from jax_extract.model import canonical
from jax_extract.model.attention import Attention
from jax_extract.model.heads import ONLY_HEADS, Heads
from jax_extract.model.transformer import Transformer
from jax_extract.numerics.arithmetic import to_float
from jax_extract.results.result import Result

_MOST_DROPPED = 1e-3
"""The largest share of any weights that is dropped as noise, however rough the result. A rough
result is often much better than its estimate says."""


@dataclasses.dataclass(frozen=True)
class Export:
    """What `export` wrote.

    Attributes:
        module: The Flax module that the checkpoint is for.
        arguments: Its constructor's arguments, also saved as module.json.
        skip: The file of the residual term [width, outputs], if there is one and the module has
            no place for it. Add `X @ skip` to its output.
        errors: In a copy of a checkpoint, how far each rewritten layer is from its result.
    """

    folder: Path
    module: str
    arguments: dict[str, Any]
    skip: Path | None
    errors: dict[str, float] = dataclasses.field(default_factory=dict)


def export(
    result: Result | Sequence[Result],
    folder: files.PathLike,
    *,
    force: bool = False,
    into: files.PathLike | None = None,
    layer: int | str | None = None,
    assume: Mapping[str, Any] | None = None,
    unconfirmed: bool = False,
) -> Export:
    """Write a recovered model as an Orbax checkpoint, factored at the recovered rank.

    Bare attention is written for `flax.linen.MultiHeadDotProductAttention`, attention with a norm
    or positions for `jax_extract_models.RecoveredAttention`, and a Transformer for
    `jax_extract_models.OneLayerTransformer`, in float64. `force` replaces an earlier export.

    With `into`, `folder` gets a copy of that checkpoint instead, in its own layout and dtype, with
    the result in place of `layer`. That is by default the layer it came from, and several results
    may then be given. The original is only read, and nothing is replaced.

    What is written is read back from `folder`, and kept only if it computes what the result does.
    A result whose status is `UNCONFIRMED` is exported only with `unconfirmed=True`.
    """
    # These import Flax, which is slow to import.
    from jax_extract.checkpoints.export.export_back import export_back
    from jax_extract.checkpoints.export.export_check import require_faithful

    folder = files.absolute(folder)
    if into is not None:
        given = result if isinstance(result, Sequence) else [result]
        results = [_exportable(each, unconfirmed) for each in given]
        if not results or (len(results) > 1 and layer is not None):
            raise ValueError("give one result for a named layer, or several for their own layers")
        copy = export_back(results, folder, into, layer, assume)
        return Export(copy.location, "the checkpoint's own", {}, None, copy.errors)
    if layer is not None or assume:
        raise ValueError("a layer and assumptions describe the checkpoint to export into")
    result = _exportable(result, unconfirmed)
    model = canonical.in_floats(result.model)
    noise = _noise(result)
    module, params, arguments, skip = _contents(model, noise)
    export_folder.write(
        folder, params, arguments, skip, force, lambda: require_faithful(folder, model, noise)
    )
    return Export(folder, module, arguments, None if skip is None else folder / export_folder.SKIP)


def _exportable(result: Any, unconfirmed: bool) -> Result:
    if not isinstance(result, Result):
        raise TypeError(f"expected a Result, not {type(result).__name__}")
    if result.status is Status.UNCONFIRMED and result.model is not None:
        if not unconfirmed:
            raise ValueError(
                "the result is unconfirmed: its model fits the answers, but may be wrong. To "
                "export it anyway, give unconfirmed=True (--unconfirmed)"
            )
    elif not result.ok:
        raise ValueError(
            f"the result is not a recovered model ({result.status}), so it is not exported"
        )
    if isinstance(result.model, Heads):
        raise ValueError(f"a result of extract_heads is not exported. {ONLY_HEADS}")
    if not all(np.isfinite(to_float(leaf)).all() for leaf in jax.tree.leaves(result.model)):
        raise ValueError("the result's model holds NaN or infinity, so it is not exported")
    return result


def _noise(result: Result) -> float:
    """Return the share of the model's weights that may be dropped as the result's own error."""
    true_error = result.source.get("error") if "check_status" in result.source else None
    error = result.error_estimate if true_error is None else true_error
    rounding = 1e-15 * result.model.width**0.5
    return max(rounding, min(_MOST_DROPPED, error))


class _Contents(NamedTuple):
    module: str
    params: dict[str, Any]
    arguments: dict[str, Any]
    skip: np.ndarray | None = None


def _attention(model: Attention, noise: float) -> _Contents:
    outputs = int(np.size(model.offset))
    layer = _factor(model, model.v.reshape(model.heads, model.width, outputs), noise)
    layer["out"]["bias"] = np.reshape(model.offset, outputs)
    heads, size = layer["query"]["bias"].shape
    arguments = {
        "num_heads": heads,
        "qkv_features": heads * size,
        "out_features": outputs,
        "use_bias": True,
    }
    module = "flax.linen.MultiHeadDotProductAttention"
    return _Contents(module, layer, arguments, _residual(model, noise))


def _extended(model: Attention, noise: float) -> _Contents:
    """The factors keep their own basis, in which rotary pairs are neighbours."""
    positions = model.filled_positions
    a = dict(zip(("keys", "queries"), model.score_factors, strict=True)) | vars(positions)
    a |= dict(zip(("values", "out"), model.value_factors, strict=True), offset=model.output_bias)
    size = max(a["keys"].shape[2], -(-a["values"].shape[2] // 2) * 2, 2)
    keys = np.append(a["keys"], a["key_bias"][:, None], axis=1)
    keys, queries = _balanced(keys, a["queries"].swapaxes(1, 2) * size**0.5, 2)
    values, out = _balanced(a["values"], a["out"].swapaxes(1, 2), 1)
    keys, queries, values, out = (
        np.pad(each, ((0, 0), (0, 0), (0, size - each.shape[2]))).swapaxes(0, 1)
        for each in (keys, queries, values, out)
    )
    params = {
        "query": {"kernel": queries[:-1], "bias": queries[-1]},
        "key": {"kernel": keys[:-1], "bias": keys[-1]},
        "value": {"kernel": values, "bias": np.zeros((model.heads, size))},
        "out": {"kernel": out.transpose(1, 2, 0), "bias": a["offset"]},
        "angles": np.pad(a["angles"], ((0, 0), (0, size // 2 - a["angles"].shape[1]))),
        "table": a["table"],
        "slope": a["slope"],
    }
    skip = _residual(model, noise)
    params |= {} if skip is None else {"skip": skip}
    epsilon = model.normalisation.epsilon if model.normalisation else 0.0
    arguments = {"heads": model.heads, "head_size": size, "out_features": len(out)}
    arguments |= {"norm": model.norm, "epsilon": epsilon, "window": positions.window}
    arguments |= {"distances": a["table"].shape[1], "residual": skip is not None}
    params = jax.tree.map(np.ascontiguousarray, params)
    return _Contents("jax_extract_models.RecoveredAttention", params, arguments)


def _balanced(left: np.ndarray, right: np.ndarray, together: int) -> tuple[np.ndarray, np.ndarray]:
    """Factors [heads, rows, rank] scaled alike, so that a narrow float type holds both."""

    def sizes(factor: np.ndarray) -> np.ndarray:
        squares = np.sum(factor**2, axis=1).reshape(len(factor), 1, -1, together).sum(axis=3)
        return np.where(squares > 0, squares, 1).repeat(together, axis=2) ** 0.25

    ratio = sizes(right) / sizes(left)
    return left * ratio, right / ratio


def _residual(model: Attention, noise: float) -> np.ndarray | None:
    """Return the residual term, unless noise explains it in every output and for every token.

    With no norm, skip is the linear part less every v_h, so it has all of their errors.
    """
    skip = model.skip.reshape(model.width, -1)
    if model.norm:
        return skip if skip.any() else None
    values = model.value_factors.dense()
    doubt = 3 * noise * (model.heads + 1) ** 0.5
    for size in balancing.token_sizes(model):
        largest = np.linalg.norm(values * size[:, None], axis=1).max(axis=0, initial=0)
        if (np.linalg.norm(skip * size[:, None], axis=0) > doubt * largest).any():
            return skip
    return None


def _transformer(model: Transformer, noise: float) -> _Contents:
    """The units' weights span at most `width` dimensions, which become the attention's outputs."""
    a, b = model.a, model.b
    if not b.any():
        raise ValueError("the Transformer has no units, so there is nothing to export")
    hidden, mixing = balancing.low_rank(b.reshape(len(a), -1), noise)
    values = mixing.T.reshape(model.heads, model.width, -1)
    layer = _factor(model.attention, values, noise)
    params = {
        "attention": {part: {"kernel": arrays["kernel"]} for part, arrays in layer.items()},
        "hidden": {"kernel": np.ascontiguousarray(hidden.T)},
        "output": {"kernel": a[:, None]},
    }
    heads, size = layer["query"]["bias"].shape
    arguments = {"heads": heads, "head_size": size, "units": len(a), "out_features": len(mixing)}
    return _Contents("jax_extract_models.OneLayerTransformer", params, arguments)


def _contents(model: Attention | Transformer, noise: float) -> _Contents:
    if isinstance(model, Transformer):
        return _transformer(model, noise)
    return _attention(model, noise) if model.is_bare else _extended(model, noise)


def _factor(model: Attention, values: np.ndarray, noise: float) -> Weights:
    """Kernels with [W_h | w_h] = K_h [Q_hᵀ | b_h] / √k and values_h = V_h O_h."""
    sizes = balancing.token_sizes(model)
    scoring = [balancing.low_rank_scoring(matrix, noise, sizes) for matrix in model.scoring]
    mixing = [balancing.low_rank(matrix, noise) for matrix in values]
    heads, size = max(model.heads, 1), max([1, *(len(right) for _, right in scoring + mixing)])
    query = np.zeros((model.width + 1, heads, size))
    key, value = np.zeros((2, model.width, heads, size))
    out = np.zeros((heads, size, values.shape[2]))
    for h, ((K, Q), (V, after)) in enumerate(zip(scoring, mixing, strict=True)):
        key[:, h, : len(Q)], query[:, h, : len(Q)] = K * size**0.25, Q.T * size**0.25
        value[:, h, : len(after)], out[h, : len(after)] = V, after
    return {
        "query": {"kernel": query[:-1], "bias": query[-1]},
        "key": {"kernel": key, "bias": np.zeros((heads, size))},
        "value": {"kernel": value, "bias": np.zeros((heads, size))},
        "out": {"kernel": out},
    }
