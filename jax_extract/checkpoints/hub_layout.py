"""Attention layers as Hugging Face saves them: flat matrices, with the heads in config.json."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_extract.checkpoints.layer import PARTS, Layer, Weights
from jax_extract.checkpoints.tree import CheckpointError, Key, Leaf, Tree, children, key_of
from jax_extract.files import read_json

# The query, key, value and output projections, below the layer's prefix.
_FAMILIES = (
    ("self.query", "self.key", "self.value", "output.dense"),
    ("attention.query", "attention.key", "attention.value", "output.dense"),
    ("q_lin", "k_lin", "v_lin", "out_lin"),
    ("c_attn", "c_attn", "c_attn", "c_proj"),
    ("q", "k", "v", "o"),
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("q_proj", "k_proj", "v_proj", "out_proj"),
)
_HEAD_COUNTS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "encoder_attention_heads")
_PLAIN_TYPES = (
    "bert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "electra",
    "distilbert",
    "vit",
    "deit",
    "gpt2",
)


def hub_layers(tree: Tree, config_path: Path) -> Iterator[Layer]:
    config = None
    for family in _FAMILIES:
        names = [key_of(f"{name}.kernel")[:-1] for name in family]
        size = len(names[0]) + 1
        for prefix in dict.fromkeys(key[:-size] for key in tree if key[-size:-1] == names[0]):
            projections = [_Projection.find(children(tree, prefix + name), name) for name in names]
            if all(projections):
                config = _read_config(config_path) if config is None else config
                yield _layer(prefix, [each for each in projections if each], config, config_path)


@dataclasses.dataclass(frozen=True)
class _Projection:
    matrix: Leaf
    bias: Leaf | None
    transposed: bool
    fused: bool
    extras: bool

    @classmethod
    def find(cls, own: Tree, name: Key) -> "_Projection | None":
        """PyTorch's `weight` is [out, in] and Flax's `kernel` [in, out]. GPT-2 swaps the two."""
        kind = "weight" if ("weight",) in own else "kernel"
        if (kind,) not in own or len(own[kind,].shape) != 2:
            return None
        transposed = (kind == "weight") != (name in (("c_attn",), ("c_proj",)))
        extras = bool(own.keys() - {(kind,), ("bias",)})
        return cls(own[kind,], own.get(("bias",)), transposed, name == ("c_attn",), extras)

    @property
    def shape(self) -> tuple[int, int]:
        inputs, outputs = self.matrix.shape[:: -1 if self.transposed else 1]
        return inputs, outputs // 3 if self.fused else outputs

    @property
    def is_whole(self) -> bool:
        outputs = self.matrix.shape[0 if self.transposed else 1]
        fits = self.bias is None or self.bias.shape == (outputs,)
        return fits and not (self.fused and outputs % 3)

    def read(self, third: int) -> dict[str, np.ndarray]:
        arrays = {"kernel": self.matrix.read().T if self.transposed else self.matrix.read()}
        arrays |= {"bias": self.bias.read()} if self.bias else {}
        if self.fused:
            arrays = {name: np.split(array, 3, axis=-1)[third] for name, array in arrays.items()}
        return {name: array.astype(np.float64) for name, array in arrays.items()}


def _layer(
    prefix: Key, projections: list[_Projection], config: dict[str, Any], path: Path
) -> Layer:
    shapes = [projection.shape for projection in projections]
    (width, inner), outputs = shapes[0], shapes[3][1]
    refusal, heads = config_refusal(config), _heads(config, path)
    if refusal is None and width % heads:
        raise CheckpointError(
            f"{path} gives {heads} heads, which does not divide the width {width}"
        )
    # Pruning removes heads and keeps their size.
    size = max(1, inner // heads if refusal else width // heads)
    if inner % size or shapes[:3] != [shapes[0]] * 3 or shapes[3][0] != inner:
        refusal = refusal or f"its matrices {shapes} do not fit together as self-attention"
    if not all(projection.is_whole for projection in projections):
        refusal = refusal or "a bias, or a third of a fused matrix, does not fit its projection"
    if any(projection.extras for projection in projections):
        refusal = refusal or "its projections have extra parts, such as adapters; merge them first"

    def read() -> Weights:
        weights = {
            part: each.read(k)
            for k, (part, each) in enumerate(zip(PARTS, projections, strict=True))
        }
        for part in PARTS[:3]:
            factor = _query_factor(config, prefix, size) if part == "query" else 1
            weights[part] = {
                n: factor * a.reshape(*a.shape[:-1], -1, size) for n, a in weights[part].items()
            }
        weights["out"]["kernel"] = weights["out"]["kernel"].reshape(-1, size, outputs)
        return weights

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
        refusal=refusal,
        assumption=None
        if "model_type" in config
        else "config.json has no model_type; plain attention is assumed.",
    )


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing; a Hugging Face layout needs it for the number of heads"
        )
    return read_json(path)


def _heads(config: dict[str, Any], path: Path) -> int:
    sections = [config, *(section for section in config.values() if isinstance(section, dict))]
    for name, value in (
        (n, section[n]) for section in sections for n in _HEAD_COUNTS if n in section
    ):
        text = str(value).strip().removesuffix(".0")
        if not (text.isdecimal() and len(text) < 10 and int(text)):
            raise CheckpointError(
                f"{path} gives {name} as {text[:40]!r}; it must be a whole number"
            )
        return int(text)
    raise CheckpointError(f"{path} does not give the number of heads (num_attention_heads)")


def config_refusal(config: dict[str, Any]) -> str | None:
    """Why no layer of a model with this config can be extracted, or None."""
    kind = str(config.get("model_type", "bert")).strip().lower()
    positions = str(config.get("position_embedding_type") or "absolute").strip().lower()
    plain = kind in _PLAIN_TYPES and "model_type" in config
    if "relative" in positions or (
        not plain and any("relative_attention" in name for name in config)
    ):
        return "it adds a relative position bias to its scores"
    if positions == "rotary" or (not plain and any("rope" in n or "rotary" in n for n in config)):
        return "it uses rotary position embeddings"
    if positions != "absolute":
        return f"its scores depend on position ({positions})"
    if kind not in _PLAIN_TYPES:
        return f"the model type {kind!r} is not known to have plain attention"
    return None


def _query_factor(config: dict[str, Any], prefix: Key, size: int) -> float:
    """GPT-2's options for scaling scores, as a factor on Flax's 1/√k."""

    def switch(name: str, default: bool) -> bool:
        value = config.get(name, default)
        if value not in (True, False):
            raise CheckpointError(
                f"config.json gives {name} as {value!r}; it must be true or false"
            )
        return bool(value)

    factor = 1.0 if switch("scale_attn_weights", True) else size**0.5
    if switch("scale_attn_by_inverse_layer_idx", False):
        factor /= 1 + next((int(part) for part in reversed(prefix) if part.isdecimal()), 0)
    return factor
