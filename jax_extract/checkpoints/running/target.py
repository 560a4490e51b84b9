"""One layer of a checkpoint as a black box, and as the truth to compare with afterwards.

The black box runs in Flax, and the truth is worked out from the weights, so each checks the other.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jax_extract.checkpoints.files.locate import Checkpoint, open_checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError, finite
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.config_file import shown
from jax_extract.checkpoints.layouts.further_parts import with_further_parts
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.norms import NormWeights, norm_after, norm_in_front
from jax_extract.checkpoints.layouts.storage import Weights
from jax_extract.checkpoints.running.folding import folded
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.common import limits
from jax_extract.disk.files import PathLike
from jax_extract.engine.blackbox import BlackBox, float_type, from_jax, from_mpmath
from jax_extract.model.attention import Attention
from jax_extract.model.canonical import canonicalise, read_out
from jax_extract.model.transformer import Transformer
from jax_extract.numerics.arithmetic import matmul, precision, to_exact, to_float
from jax_extract_models import FlaxAttention, OneLayerTransformer, Rotary, SubLayer

LAYER_SCOPES = ("attention", "normed", "sublayer")


@dataclasses.dataclass(frozen=True)
class Target:
    """A layer with its weights read, and with what stands before and after it.

    Attributes:
        readout: The vector that makes its outputs one number, or None for all of them.
        network: The two kernels of the ReLU network, if the target is a one-layer Transformer.
        norm: The norm in front, if the scope includes it.
        norm_after: The same for a norm on the outputs.
        scope: One of `LAYER_SCOPES`.
    """

    checkpoint: Checkpoint
    layer: Layer
    weights: Weights
    readout: np.ndarray | None
    network: tuple[np.ndarray, np.ndarray] | None = None
    norm: NormWeights | None = None
    norm_after: NormWeights | None = None
    scope: str = "attention"

    @property
    def is_bare(self) -> bool:
        """Whether the black box is stock attention, with no norm, positions or further part."""
        return self.scope == "attention" and self.layer.is_plain and not self.layer.positions

    @property
    def name(self) -> str:
        """The layer's name."""
        return self.layer.name

    def black_box(self, dtype: Any = "float64", digits: int | None = None) -> BlackBox:
        """Returns the layer in Flax and in `dtype`, or else in mpmath at so many `digits`."""
        is_bare = self.is_bare
        module, params = self._bare_module() if is_bare else self.sublayer(last_only=True)
        readout = [] if is_bare or self.readout is None else [self.readout]
        outputs = self.layer.outputs if self.readout is None and self.network is None else None
        if digits is not None:
            limits.whole_number("digits", digits, most=limits.MAX_DIGITS)
            twin = module.twin({"params": params}, *readout)
            return from_mpmath(twin, self.layer.width, digits, outputs)
        state = jax.tree.map(lambda array: array.astype(float_type(dtype)), (params, *readout))
        return from_jax(forward_of(module), state, self.layer.width, dtype, outputs)

    def truth(self, digits: int | None = None) -> Attention | Transformer:
        """Returns the checkpoint's own canonical form. Recovery never sees it.

        For a bare layer that is W = K·Qᵀ/√k, w = K·b/√k with the query's bias b, and v = V·O, for
        each head. With `digits`, those products are taken in mpmath.
        """
        if not self.is_bare:
            whole = folded(*self.sublayer())
            return whole if self.readout is None else read_out(whole, self.readout)
        convert = to_float if digits is None else to_exact
        Q, K, V, out = (jax.tree.map(convert, arrays) for arrays in self.weights.values())
        heads = range(self.layer.heads)
        with precision(digits):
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
        """Returns the Flax module of the layer with its norm and positions, and its parameters."""
        layer = self.layer
        key_heads = layer.storage.shape.key_heads
        params: dict[str, Any] = dict(self.weights)
        one_per_group = np.s_[..., :: layer.heads // key_heads, :]
        for part in ("key", "value"):
            params[part] = {name: array[one_per_group] for name, array in params[part].items()}
        options, params = with_further_parts(layer, params)
        options |= {"window": layer.window, "buckets": layer.buckets}
        options["residual"] = self.scope == "sublayer"
        if after := self.norm_after:
            params["norm_after"] = after.params
            options |= {"norm_after": after.kind, "epsilon_after": after.epsilon}
            options["post_norm"] = layer.family.norm_takes_residual
        if layer.angles:
            options["rotary"] = Rotary(layer.angles, layer.neighbours)
        if layer.alibi:
            options |= {"alibi": True, "alibi_scale": layer.alibi}
        if self.norm:
            params["norm"] = self.norm.params
            options |= {"norm": self.norm.kind, "epsilon": self.norm.epsilon}
        if layer.table:
            params["relative_bias"] = finite(layer.table.read(), f"{layer.name}'s position bias")
        shape = (layer.heads, layer.head_size, layer.outputs, key_heads)
        return SubLayer(*shape, last_only=last_only, **options), params

    def _bare_module(self) -> tuple[Any, dict[str, Any]]:
        """Returns stock Flax attention with the readout or the network, and its parameters."""
        layer = self.layer
        if self.network is None:
            scalar = self.readout is not None
            module = FlaxAttention(layer.heads, layer.head_size, layer.outputs, scalar=scalar)
            readout: dict[str, Any] = {"readout": self.readout} if scalar else {}
            return module, {"attention": self.weights} | readout
        hidden, output = self.network
        kernels = {part: {"kernel": arrays["kernel"]} for part, arrays in self.weights.items()}
        params = {"attention": kernels, "hidden": {"kernel": hidden}, "output": {"kernel": output}}
        return OneLayerTransformer(layer.heads, layer.head_size, len(output), layer.outputs), params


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
    """Opens a checkpoint and returns one of its layers, as `Oracle.from_checkpoint` chooses it."""
    checkpoint = open_checkpoint(path, step, assume)
    chosen = catalogue(checkpoint).choose(layer)
    return target_of(checkpoint, chosen, readout, seed, transformer, scope)


def target_of(
    checkpoint: Checkpoint, chosen: Layer, readout: Any, seed: int, transformer: bool, scope: str
) -> Target:
    """Reads the weights of a layer.

    Args:
        readout: As for `choose_readout`. With a norm or positions, None means all the outputs.
        transformer: Whether to take in the ReLU network that follows the layer.
        scope: "attention"; "normed" to take in the norm in front; or "sublayer" to take in the
            residual connection and the norms on both sides.
    """
    if scope not in LAYER_SCOPES:
        raise ValueError(f"scope must be {', '.join(LAYER_SCOPES)}, block or model, not {scope!r}")
    weights = chosen.weights()
    norm, after = _norms_in_scope(chosen, scope)
    target = Target(checkpoint, chosen, weights, None, norm=norm, norm_after=after, scope=scope)
    if not transformer:
        readout = "all" if readout is None and not target.is_bare else readout
        vector = choose_readout(readout, chosen.outputs, seed)
        if after and vector is not None:
            raise ValueError("a norm after a layer is read from all its outputs; give no readout")
        return dataclasses.replace(target, readout=vector)
    if not target.is_bare:
        raise CheckpointError("the one-layer Transformer has no norm and no positions")
    if readout is not None:
        raise ValueError("a Transformer has one output, and takes no readout")
    network = _network_after(chosen)
    _require_relu(chosen)
    # The key's bias does not count, since it cancels in the softmax.
    if any(weights[part]["bias"].any() for part in ("query", "value", "out")):
        raise CheckpointError(f"layer {chosen.name} has biases; the one-layer Transformer has none")
    return dataclasses.replace(target, network=network)


def _norms_in_scope(layer: Layer, scope: str) -> tuple[NormWeights | None, NormWeights | None]:
    """Returns the norm in front and the norm after, where the scope takes them in."""
    if scope != "sublayer":
        return norm_in_front(layer) if scope == "normed" else None, None
    family = layer.family
    if not family.is_declared or family.gains or layer.outputs != layer.width:
        raise CheckpointError(
            "the way from this layer to its residual stream is not read; give --scope normed, or "
            "wrap the whole sub-layer with Oracle.from_flax or from_torch"
        )
    return None if family.post_norm else norm_in_front(layer), norm_after(layer)


@functools.cache
def forward_of(module: Any) -> Callable[[Any, jax.Array], Any]:
    """Returns one function for equal Flax modules, so that layers share their compilations."""

    def forward(state: tuple[Any, ...], X: jax.Array) -> Any:
        params, *readout = state
        answer = module.apply({"params": params}, X)
        return answer @ readout[0] if readout else answer

    return forward


def _require_relu(layer: Layer) -> None:
    """Refuses a network whose config, or whose user, says that it has another activation."""
    family = layer.family
    stated = [part.options[name] for name, part in family.stated(family.activation_options)]
    for activation in filter(None, [*stated, layer.assume.activation]):
        if str(activation).lower() != "relu":
            raise CheckpointError(
                f"its activation is {shown(activation)}; the one-layer Transformer has ReLU"
            )


def _network_after(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Returns the two dense kernels beside the layer that lead from its outputs to one number."""
    block = layer.modules[layer.prefix[:-1]]
    dense = {key[0]: x for key, x in block.items() if key[1:] == ("kernel",) and len(x.shape) == 2}
    units = {name: x.shape[1] for name, x in dense.items() if x.shape[0] == layer.outputs}
    pairs = itertools.product(units, dense)
    chains = [(a, b) for a, b in pairs if a != b and dense[b].shape == (units[a], 1)]
    if len(chains) != 1:
        raise CheckpointError(
            f"expected one pair of dense kernels [{layer.outputs}, units] and [units, 1] beside "
            f"{layer.name}, and found {len(chains)}"
        )
    for name in chains[0]:
        if (name, "bias") in block and block[name, "bias"].read().any():
            raise CheckpointError(f"{name} has a bias; the one-layer Transformer has none")
    hidden, output = (finite(dense[name].read(), name) for name in chains[0])
    return hidden, output
