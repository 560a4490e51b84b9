"""What a config.json says of a layer's attention, and whether all of that is understood."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, Key
from jax_extract.checkpoints.layouts.families import MODEL_TYPES, Family

_HEAD_COUNTS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "encoder_attention_heads")
_CLIP_TOWERS = {"text": 8, "vision": 12}
"""With the heads that each has if its section leaves them out."""

_TOPICS = {
    "angles": r"rope_(scaling|parameters|type|interleave|factor)|rotary_(pct|dim)|partial_rotary",
    "rotary": r"(?<![a-z])rope|rotary",
    "positions": r"^position_embedding_type$",
    "window": r"window",
    "scale": r"scal.*(attn|attention|qk|query)|(attn|attention|qk|query).*(scal|multipl|temper)",
    "table": r"relative_(attention|pos)",
    "": r"alibi|soft_?cap|(attn|attention).*cap|qk_?(layer_?)?(norm|ln)|normalize_qk|clip_qkv|sink"
    r"|sparse_att|chunk.*attention|attention.*chunk|attention_(type|layers)|auto_map|use_gate",
}
"""Options that change attention, by what would account for them."""

_INERT = ("max_window_layers", "relative_attention_num_buckets")
"""These mean nothing without another option or an array, which is judged in their place."""


class Config(NamedTuple):
    """`options` are empty if there is no file at `path`."""

    options: Mapping[str, Any]
    path: Path

    def of_layer(self, prefix: Key) -> Self:
        """With the options of this layer's tower or stack on top."""
        own: dict[str, Any] = {}
        for tower, heads in _CLIP_TOWERS.items():
            if self.kind == "clip" and f"{tower}_model" in prefix:
                sections = (self.options.get(f"{tower}_config{end}") for end in ("", "_dict"))
                own = {"num_attention_heads": heads}
                for section in sections:
                    own |= section if isinstance(section, dict) else {}
                own["model_type"] = "clip"
        for stack in {"encoder", "decoder"} & set(prefix):
            if f"{stack}_attention_heads" in self.options:
                own = {"num_attention_heads": self.options[f"{stack}_attention_heads"]}
        return self._replace(options={**self.options, **own})

    @property
    def kind(self) -> str | None:
        return _type(self.options)

    @property
    def heads(self) -> int | None:
        """Those of an inner section count only if all the sections agree."""
        inner = [section for section in self.options.values() if isinstance(section, dict)]
        for sections in ([self.options], inner):
            names = ((next((n for n in _HEAD_COUNTS if n in s), None), s) for s in sections)
            if counts := {self._whole(name, section[name]) for name, section in names if name}:
                return counts.pop() if len(counts) == 1 else None
        return None

    def whole(self, name: str | None, default: int) -> int:
        value = self.options.get(name or "")
        return default if value is None else self._whole(name, value)

    def number(self, default: float, *names: str) -> float:
        """The first of these options that is given, here or among the rotary ones."""
        given = {**self.options, **_rope(self.options)}
        name = next((name for name in names if given.get(name) is not None), None)
        try:
            value = default if name is None else float(given[name])
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not 0 < value < math.inf:
            raise CheckpointError(f"{self.path} must give {name or names[0]} as a positive number")
        return value

    def switch(self, name: str, default: bool) -> bool:
        value = self.options.get(name, default)
        if value not in (True, False):
            raise CheckpointError(
                f"config.json gives {name} as {value!r}; it must be true or false"
            )
        return bool(value)

    def gpt2_factor(self, prefix: Key, size: int) -> float:
        """What PyTorch's GPT-2 multiplies scores by, beside 1/√k."""
        factor = 1.0 if self.switch("scale_attn_weights", True) else size**0.5
        if self.switch("scale_attn_by_inverse_layer_idx", False):
            factor /= 1 + _number_in(prefix)
        return factor

    def window(self, family: Family, prefix: Key) -> int | None:
        """Qwen2 has one only on request, and only in its later layers."""
        if not family.window or self.options.get("sliding_window", True) is None:
            return None
        if self.kind == "qwen2":
            if not self.switch("use_sliding_window", False):
                return None
            kinds, index = self.options.get("layer_types"), _number_in(prefix)
            sliding = index >= self.options.get("max_window_layers", 28)
            if isinstance(kinds, list):
                sliding = kinds[index : index + 1] == ["sliding_attention"]
            if not sliding:
                return None
        return self.whole("sliding_window", family.window)

    def angles(self, share: float, size: int) -> tuple[float, ...]:
        """The turn of each rotary pair for one step of distance."""
        share = self.number(share, "partial_rotary_factor", "rotary_pct") if share < 1 else 1
        dimensions = int(size * share)
        if dimensions % 2 or dimensions > size:
            raise CheckpointError(f"{self.path} turns {dimensions} of a head's {size} dimensions")
        base = self.number(10_000, "rope_theta", "rotary_emb_base")
        angles = base ** -(np.arange(0, dimensions, 2) / dimensions)
        if (kind := _rope_type(self.options)) == "default":
            return tuple(angles.tolist())
        kept: Any = 0.0
        if kind == "llama3":
            # Pairs that turn many times within the first context keep their speed.
            names = "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
            context, low, high = (self.number(math.nan, name) for name in names)
            turns = context * angles / (2 * math.pi)
            kept = np.clip((turns - low) / max(high - low, 1e-12), 0, 1)
        return tuple((angles * (kept + (1 - kept) / self.number(math.nan, "factor"))).tolist())

    def _whole(self, name: str | None, value: Any) -> int:
        text = str(value).strip().removesuffix(".0")
        if not (text.isdecimal() and len(text) < 10 and int(text)):
            raise CheckpointError(
                f"{self.path} gives {name} as {text[:40]!r}; it must be a whole number"
            )
        return int(text)


def type_refusal(options: Mapping[str, Any]) -> str | None:
    """Why no layer of this Hugging Face model can be extracted, or None."""
    kind = _type(options)
    positions = str(options.get("position_embedding_type") or "absolute").strip().lower()
    family = MODEL_TYPES.get(kind or "")
    unread = f", in a way that is not known for the model type {kind!r}"
    unknown = kind is not None and family is None
    if "relative" in positions or (unknown and any("relative_attention" in n for n in options)):
        return f"it adds a relative position bias to its scores{unread}"
    if positions == "rotary" or (unknown and any("rope" in n or "rotary" in n for n in options)):
        return f"it uses rotary position embeddings{unread}"
    if positions != "absolute":
        return f"its scores depend on position ({positions})"
    if unknown:
        return (
            f"the model type {kind!r} is not known to have plain attention; if it does, give "
            "--assume ignore=model_type"
        )
    if not (family and family.rotary):
        return None
    if _rope_type(options) not in ("default", "linear", "llama3"):
        return f"its rotary positions are scaled by {_rope_type(options)[:40]!r}, which is not read"
    if options.get("rope_interleaved"):
        return "its config asks for rope_interleaved, which its own library ignores"
    share = {**options, **_rope(options)}.get("partial_rotary_factor")
    if family.rotary == 1 and share not in (None, 1):
        return "its config gives a partial_rotary_factor, which its own library does not support"
    return None


def option_refusal(options: Mapping[str, Any], understood: frozenset[str]) -> str | None:
    """An option that changes attention, unless its topic or its name is `understood`."""
    for name, value in _in_use(options):
        for topic, pattern in _TOPICS.items():
            if re.search(pattern, name.lower()) and understood.isdisjoint((topic, name)):
                stated = (
                    f"--assume {topic}=…, or " if topic in ("rotary", "window", "scale") else ""
                )
                return (
                    f"its config sets {name} to {str(value)[:40]}, which is not read for such a "
                    f"layer; give {stated}--assume ignore={name} if it has no effect"
                )
    return None


def _in_use(options: Any) -> Iterator[tuple[str, Any]]:
    """At any depth, since Keras and training scripts nest their options."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            if value and name not in _INERT and value != "absolute":
                yield name, value
            if name not in ("label2id", "id2label", "rope_scaling", "rope_parameters"):
                yield from _in_use(value)
    elif isinstance(options, list):
        for each in options:
            yield from _in_use(each)


def _number_in(prefix: Key) -> int:
    return next((int(part) for part in reversed(prefix) if part.isdecimal()), 0)


def _type(options: Mapping[str, Any]) -> str | None:
    return str(options["model_type"]).strip().lower() if "model_type" in options else None


def _rope(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """transformers 4 calls these options rope_scaling, and 5 rope_parameters."""
    found = options.get("rope_scaling") or options.get("rope_parameters") or {}
    return found if isinstance(found, dict) else {"rope_type": found}


def _rope_type(options: Mapping[str, Any]) -> str:
    return str(_rope(options).get("rope_type", _rope(options).get("type", "default")))
