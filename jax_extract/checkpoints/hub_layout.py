"""Attention layers as Hugging Face saves them: flat matrices, with the heads in config.json."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jax_extract.checkpoints.hub_config import Config, config_refusal
from jax_extract.checkpoints.layer import PARTS, Layer, RelativeBias, Weights
from jax_extract.checkpoints.norms import NormWeights, read_norm
from jax_extract.checkpoints.tree import CheckpointError, Key, Leaf, Tree, children, key_of

# The query, key, value and output projections, below the layer's prefix.
_LAYOUTS = (
    ("self.query", "self.key", "self.value", "output.dense"),
    ("attention.query", "attention.key", "attention.value", "output.dense"),
    ("q_lin", "k_lin", "v_lin", "out_lin"),
    ("c_attn", "c_attn", "c_attn", "c_proj"),
    ("query_key_value", "query_key_value", "query_key_value", "dense"),
    ("q", "k", "v", "o"),
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q_proj", "k_proj", "v_proj", "out_proj"),
)
_BY_THIRDS, _BY_HEADS = ("c_attn",), ("query_key_value",)
"""Fused matrices. GPT-2's has all the queries first, and GPT-NeoX's all of the first head."""

_ENCODER = (
    "An encoder layer also attends to later tokens. The last token has none, so the bias is "
    "recovered for earlier ones alone."
)


def hub_layers(tree: Tree, config_path: Path) -> Iterator[Layer]:
    config = None
    for layout in _LAYOUTS:
        names = [key_of(f"{name}.kernel")[:-1] for name in layout]
        size = len(names[0]) + 1
        for prefix in dict.fromkeys(key[:-size] for key in tree if key[-size:-1] == names[0]):
            projections = [Projection.find(children(tree, prefix + name), name) for name in names]
            if all(projections):
                config = config or Config.read(config_path)
                yield _layer(tree, prefix, [each for each in projections if each], config)


@dataclasses.dataclass(frozen=True)
class Projection:
    name: Key
    matrix: Leaf
    bias: Leaf | None
    transposed: bool
    extras: bool

    @classmethod
    def find(cls, own: Tree, name: Key) -> "Projection | None":
        """PyTorch's `weight` is [out, in] and Flax's `kernel` [in, out]. GPT-2 swaps the two."""
        kind = "weight" if ("weight",) in own else "kernel"
        if (kind,) not in own or len(own[kind,].shape) != 2:
            return None
        transposed = (kind == "weight") != (name in (("c_attn",), ("c_proj",), ("c_fc",)))
        extras = bool(own.keys() - {(kind,), ("bias",)})
        return cls(name, own[kind,], own.get(("bias",)), transposed, extras)

    @property
    def fused(self) -> bool:
        return self.name in (_BY_THIRDS, _BY_HEADS)

    @property
    def shape(self) -> tuple[int, int]:
        inputs, outputs = self.matrix.shape[:: -1 if self.transposed else 1]
        return inputs, outputs // 3 if self.fused else outputs

    @property
    def is_whole(self) -> bool:
        outputs = self.matrix.shape[0 if self.transposed else 1]
        fits = self.bias is None or self.bias.shape == (outputs,)
        return fits and not (self.fused and outputs % 3)

    def read(self, third: int = 0, head_size: int = 1) -> dict[str, np.ndarray]:
        arrays = {"kernel": self.matrix.read().T if self.transposed else self.matrix.read()}
        arrays |= {"bias": self.bias.read()} if self.bias else {}
        if self.fused:
            run = head_size if self.name == _BY_HEADS else self.shape[1]
            picked = np.arange(3 * self.shape[1]) // run % 3 == third
            arrays = {name: array[..., picked] for name, array in arrays.items()}
        return {name: array.astype(np.float64) for name, array in arrays.items()}


def _layer(tree: Tree, prefix: Key, projections: list[Projection], config: Config) -> Layer:
    shapes = [projection.shape for projection in projections]
    (width, inner), shared, outputs = shapes[0], shapes[1][1], shapes[3][1]
    refusal, heads, family = config_refusal(config.options), config.heads, config.family
    if refusal is None and width % heads and not config.options.get(family.size_option or ""):
        raise CheckpointError(
            f"{config.path} gives {heads} heads, which does not divide the width {width}"
        )
    # Pruning removes heads and keeps their size.
    size = max(1, inner // heads if refusal else config.whole(family.size_option, width // heads))
    grouped = family.rotary and shared and not (inner % shared or shared % size)
    expected = [(width, inner), *[(width, shared if grouped else inner)] * 2, (inner, outputs)]
    if inner % size or shapes != expected:
        refusal = refusal or f"its matrices {shapes} do not fit together as self-attention"
    if not all(projection.is_whole for projection in projections):
        refusal = refusal or "a bias, or a third of a fused matrix, does not fit its projection"
    if any(projection.extras for projection in projections):
        refusal = refusal or "its projections have extra parts, such as adapters; merge them first"
    if prefix[-1:] == ("EncDecAttention",):
        refusal = refusal or "it is cross-attention, whose keys come from another sequence"
    relative = _relative_bias(tree, prefix, config) if family.relative and not refusal else None
    if family.relative and (relative is None or relative.table.shape[1] != inner // size):
        refusal = refusal or "no table of its relative position bias, with its heads, was found"

    def read() -> Weights:
        weights = {
            part: each.read(k, size)
            for k, (part, each) in enumerate(zip(PARTS, projections, strict=True))
        }
        for part in PARTS[:3]:
            factor = config.query_factor(prefix, size) if part == "query" else 1
            weights[part] = {
                n: factor * a.reshape(*a.shape[:-1], -1, size) for n, a in weights[part].items()
            }
        weights["out"]["kernel"] = weights["out"]["kernel"].reshape(-1, size, outputs)
        return weights

    untyped = "config.json has no model_type; plain attention is assumed."
    notes = {untyped: "model_type" not in config.options, _ENCODER: relative and relative.two_sided}
    return Layer(
        name=".".join(prefix) or "attention",
        prefix=prefix,
        width=width,
        heads=inner // size,
        head_size=size,
        outputs=outputs,
        dtype=projections[0].matrix.dtype,
        biases=any(projection.bias for projection in projections),
        read=read,
        read_norm=functools.partial(_norm, tree, prefix, config, width),
        key_heads=shared // size,
        angles=() if refusal else config.angles(size),
        relative_bias=relative,
        refusal=refusal,
        assumption=next((note for note, applies in notes.items() if applies), None),
    )


def _norm(tree: Tree, prefix: Key, config: Config, width: int) -> NormWeights:
    if (norm := config.family.norm) is None:
        raise CheckpointError(
            "this model's norms come after their layers, so there is none in front; "
            "leave --scope out"
        )
    epsilon = config.number(norm.default, norm.option)
    return read_norm(tree, (*prefix[:-1], norm.name), norm.kind, epsilon, width)


def _relative_bias(tree: Tree, prefix: Key, config: Config) -> RelativeBias | None:
    """All the layers of T5's encoder, or of its decoder, use the table of the first."""
    if "block" not in prefix[:-1]:
        return None
    at = prefix.index("block")
    own = children(tree, (*prefix[: at + 1], "0", *prefix[at + 2 :], "relative_attention_bias"))
    table = own.get(("weight",)) or own.get(("embedding",))
    stack = prefix[at - 1 : at]
    two_sided = stack != ("decoder",) if stack else not config.switch("is_decoder", False)
    farthest = config.whole("relative_attention_max_distance", 128)
    # A table needs a bucket for one distance and a bucket for many, on each side that it serves.
    if (
        table is None
        or len(table.shape) != 2
        or not 2 * (1 + two_sided) <= table.shape[0] < farthest * 2
    ):
        return None
    return RelativeBias(table, farthest, two_sided)
