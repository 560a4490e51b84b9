"""A chosen layer as a black box, and as the truth to compare with afterwards."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from jax_extract.checkpoints.files.locate import Checkpoint, open_checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError, children, finite
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.norms import NormWeights, norm_in_front
from jax_extract.checkpoints.layouts.storage import Weights
from jax_extract.checkpoints.running.folding import folded
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.common import limits
from jax_extract.disk.files import PathLike
from jax_extract.engine.blackbox import BlackBox, float_type, from_jax, from_mpmath
from jax_extract.model.attention import Attention
from jax_extract.model.canonical import canonicalise, read_out
from jax_extract.model.transformer import Transformer
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import matmul
from jax_extract_models import Buckets, FlaxAttention, OneLayerTransformer, Rotary, SubLayer

SCOPES = ("attention", "normed")


@dataclasses.dataclass(frozen=True)
class Target:
    """Attributes:
    network: The two kernels of the ReLU network, if the target is a Transformer.
    norm: The norm in front, if the scope includes it.
    """

    checkpoint: Checkpoint
    layer: Layer
    weights: Weights
    readout: np.ndarray | None
    network: tuple[np.ndarray, np.ndarray] | None = None
    norm: NormWeights | None = None

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def is_bare(self) -> bool:
        return self.norm is None and self.layer.positions is None

    @property
    def has_biases(self) -> bool:
        """The key bias does not count: it cancels in the softmax."""
        return any(self.weights[part]["bias"].any() for part in ("query", "value", "out"))

    def black_box(self, dtype: Any = "float64", digits: int | None = None) -> BlackBox:
        """The layer in Flax and in `dtype`, or its mpmath twin at `digits`."""
        module, params = self._module() if self.is_bare else self.sublayer(last_only=True)
        after = () if self.is_bare or self.readout is None else (self.readout,)
        outputs = self.layer.outputs if self.readout is None and self.network is None else None
        if digits is not None:
            limits.whole_number("digits", digits, most=limits.MAX_DIGITS)
            twin = module.twin({"params": params}, *after)
            return from_mpmath(twin, self.layer.width, digits, outputs)
        state = jax.tree.map(lambda array: array.astype(float_type(dtype)), (params, *after))
        return from_jax(forward_of(module), state, self.layer.width, dtype, outputs)

    def truth(self, digits: int | None = None) -> Attention | Transformer:
        """The checkpoint's own canonical form. Recovery never sees it."""
        if not self.is_bare:
            whole = folded(*self.sublayer())
            return whole if self.readout is None else read_out(whole, self.readout)
        convert = arithmetic.to_float if digits is None else arithmetic.to_exact
        Q, K, V, out = (
            jax.tree.map(convert, self.weights[n]) for n in ("query", "key", "value", "out")
        )
        heads = range(self.layer.heads)
        with arithmetic.precision(digits):
            keys = K["kernel"] / convert(self.layer.head_size) ** 0.5
            W = np.stack([matmul(keys[:, h], Q["kernel"][:, h].T) for h in heads])
            w = np.stack([matmul(keys[:, h], Q["bias"][h]) for h in heads])
            after = self.network[0] if self.network else self.readout
            if after is not None:
                out = {name: matmul(array, after) for name, array in out.items()}
            v = np.stack([matmul(V["kernel"][:, h], out["kernel"][h]) for h in heads])
            if self.network:
                return Transformer(W, self.network[1][:, 0], v.transpose(2, 0, 1), digits=digits)
            offset = out["bias"] + sum(matmul(V["bias"][h], out["kernel"][h]) for h in heads)
            return canonicalise(Attention(W, v, w=w, offset=offset, digits=digits))

    def sublayer(self, last_only: bool = False) -> tuple[SubLayer, dict[str, Any]]:
        """The layer with its norm and positions, and its parameters."""
        layer, norm, params = self.layer, self.norm, dict[str, Any](self.weights)
        for part in ("key", "value"):
            each = np.s_[..., :: layer.heads // layer.key_heads, :]
            params[part] = {name: array[each] for name, array in params[part].items()}
        options: dict[str, Any] = {"window": layer.window}
        if layer.angles:
            options["rotary"] = Rotary(layer.angles, layer.neighbours)
        if layer.alibi:
            options |= {"alibi": True, "alibi_scale": layer.alibi}
        if norm:
            params["norm"] = norm.params
            options |= {"norm": norm.kind, "epsilon": norm.epsilon}
        if bias := layer.relative_bias:
            params["relative_bias"] = finite(bias.table.read(), f"{layer.name}'s position bias")
            options["buckets"] = Buckets(bias.table.shape[0], bias.max_distance, bias.two_sided)
        shape = layer.heads, layer.head_size, layer.outputs, layer.key_heads
        return SubLayer(*shape, last_only=last_only, **options), params

    def _module(self) -> tuple[Any, dict[str, Any]]:
        heads, size, outputs = self.layer.heads, self.layer.head_size, self.layer.outputs
        if self.network is None:
            module = FlaxAttention(heads, size, outputs, scalar=self.readout is not None)
            return module, {"attention": self.weights} | (
                {"readout": self.readout} if module.scalar else {}
            )
        hidden, output = self.network
        kernels = {part: {"kernel": arrays["kernel"]} for part, arrays in self.weights.items()}
        params = {"attention": kernels, "hidden": {"kernel": hidden}, "output": {"kernel": output}}
        return OneLayerTransformer(heads, size, len(output), outputs), params


def open_target(
    path: PathLike,
    *,
    layer: int | str | None = None,
    step: int | None = None,
    readout: Any = None,
    seed: int = 0,
    transformer: bool = False,
    scope: str = "attention",
    assume: Mapping[str, Any] | None = None,
) -> Target:
    checkpoint = open_checkpoint(path, step, assume)
    chosen = catalogue(checkpoint).choose(layer)
    return target_of(checkpoint, chosen, readout, seed, transformer, scope)


def target_of(
    checkpoint: Checkpoint, chosen: Layer, readout: Any, seed: int, transformer: bool, scope: str
) -> Target:
    if scope not in SCOPES:
        raise ValueError(f"scope must be attention, normed, block or model, not {scope!r}")
    weights, norm = chosen.weights(), norm_in_front(chosen) if scope == "normed" else None
    extended = bool(norm or chosen.positions)
    if not transformer:
        readout = "all" if readout is None and extended else readout
        vector = choose_readout(readout, chosen.outputs, seed)
        return Target(checkpoint, chosen, weights, vector, norm=norm)
    if extended:
        raise CheckpointError("the one-layer Transformer has no norm and no positions")
    if readout is not None:
        raise ValueError("a Transformer has one output, and takes no readout")
    target = Target(checkpoint, chosen, weights, None, _find_network(checkpoint, chosen))
    if target.has_biases:
        raise CheckpointError(f"layer {chosen.name} has biases; the one-layer Transformer has none")
    return target


def _find_network(checkpoint: Checkpoint, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """The two dense layers beside the attention layer that lead from its outputs to one number."""
    siblings = children(checkpoint.tree, layer.prefix[:-1])
    dense = {
        k[0]: leaf for k, leaf in siblings.items() if k[1:] == ("kernel",) and len(leaf.shape) == 2
    }
    chains = [
        (first, second)
        for first in dense
        for second in dense.keys() - {first}
        if dense[first].shape[0] == layer.outputs
        and dense[second].shape == (dense[first].shape[1], 1)
    ]
    if len(chains) != 1:
        raise CheckpointError(
            f"expected one pair of dense kernels [{layer.outputs}, units] and [units, 1] beside "
            f"{layer.name}, and found {len(chains)}"
        )
    for name in chains[0]:
        if (name, "bias") in siblings and siblings[name, "bias"].read().any():
            raise CheckpointError(f"{name} has a bias; the one-layer Transformer has none")
    hidden, output = (finite(dense[name].read(), name) for name in chains[0])
    return hidden, output


@functools.cache
def forward_of(module: nn.Module) -> Callable[[Any, jax.Array], Any]:
    """One function for each shape of layer, so that a model's layers share their compilations."""

    def forward(state: tuple[Any, ...], X: jax.Array) -> Any:
        params, *readout = state
        answer: Any = module.apply({"params": params}, X)
        return answer @ readout[0] if readout else answer

    return forward
