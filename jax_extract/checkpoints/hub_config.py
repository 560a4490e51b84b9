"""What a Hugging Face config.json says of a model's attention. Each known type has one record."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_extract.checkpoints.tree import CheckpointError, Key
from jax_extract.files import read_json

_HEAD_COUNTS = ("num_attention_heads", "n_heads", "n_head", "num_heads", "encoder_attention_heads")


class PreNorm(NamedTuple):
    """The norm in front: its name beside the layer, its kind, and its ε's option and default."""

    name: str
    kind: str
    option: str
    default: float


class Family(NamedTuple):
    """Attributes:
    norm: None if the norm comes after the layer.
    rotary: The default share of each head that turns.
    relative: Whether scores get T5's bias, and no 1/√k.
    size_option: What gives the head size, where that need not be width ÷ heads.
    """

    norm: PreNorm | None = None
    rotary: float = 0.0
    relative: bool = False
    size_option: str | None = None


_VIT = Family(PreNorm("layernorm_before", "layer", "layer_norm_eps", 1e-12))
FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), Family()),
    **dict.fromkeys(("electra", "distilbert"), Family()),
    "vit": _VIT,
    "deit": _VIT,
    "gpt2": Family(PreNorm("ln_1", "layer", "layer_norm_epsilon", 1e-5)),
    "llama": Family(PreNorm("input_layernorm", "rms", "rms_norm_eps", 1e-6), 1, False, "head_dim"),
    "gpt_neox": Family(PreNorm("input_layernorm", "layer", "layer_norm_eps", 1e-5), 0.25),
    "t5": Family(PreNorm("layer_norm", "rms", "layer_norm_epsilon", 1e-6), 0, True, "d_kv"),
}


class Config(NamedTuple):
    options: Mapping[str, Any]
    path: Path

    @classmethod
    def read(cls, path: Path) -> "Config":
        if not path.is_file():
            raise CheckpointError(
                f"{path} is missing; a Hugging Face layout needs it for the number of heads"
            )
        return cls(read_json(path), path)

    @property
    def kind(self) -> str:
        return _type(self.options)

    @property
    def family(self) -> Family:
        return FAMILIES.get(self.kind, Family())

    @property
    def heads(self) -> int:
        inner = (section for section in self.options.values() if isinstance(section, dict))
        for section in (self.options, *inner):
            for name in _HEAD_COUNTS:
                if name in section:
                    return self._whole(name, section[name])
        raise CheckpointError(
            f"{self.path} does not give the number of heads (num_attention_heads)"
        )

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

    def query_factor(self, prefix: Key, size: int) -> float:
        """What scores are multiplied by, beside Flax's 1/√k."""
        if self.family.relative:
            return size**0.5
        factor = 1.0 if self.switch("scale_attn_weights", True) else size**0.5
        if self.switch("scale_attn_by_inverse_layer_idx", False):
            factor /= 1 + next((int(part) for part in reversed(prefix) if part.isdecimal()), 0)
        return factor

    def angles(self, size: int) -> tuple[float, ...]:
        """The turn of each rotary pair for one step of distance."""
        if not (share := self.family.rotary):
            return ()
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


def config_refusal(options: Mapping[str, Any]) -> str | None:
    """Why no layer of a model with this config can be extracted, or None."""
    kind = _type(options)
    positions = str(options.get("position_embedding_type") or "absolute").strip().lower()
    known = kind in FAMILIES and "model_type" in options
    unread = f", in a way that is not known for the model type {kind!r}"
    if "relative" in positions or (not known and any("relative_attention" in n for n in options)):
        return f"it adds a relative position bias to its scores{unread}"
    if positions == "rotary" or (not known and any("rope" in n or "rotary" in n for n in options)):
        return f"it uses rotary position embeddings{unread}"
    if positions != "absolute":
        return f"its scores depend on position ({positions})"
    if kind not in FAMILIES:
        return f"the model type {kind!r} is not known to have plain attention"
    if FAMILIES[kind].rotary and _rope_type(options) not in ("default", "linear", "llama3"):
        return f"its rotary positions are scaled by {_rope_type(options)[:40]!r}, which is not read"
    if FAMILIES[kind].rotary and options.get("rope_interleaved"):
        return "its config asks for rope_interleaved, which its own library ignores"
    return None


def _type(options: Mapping[str, Any]) -> str:
    return str(options.get("model_type", "bert")).strip().lower()


def _rope(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """transformers 4 calls these options rope_scaling, and 5 rope_parameters."""
    found = options.get("rope_scaling") or options.get("rope_parameters") or {}
    return found if isinstance(found, dict) else {"rope_type": found}


def _rope_type(options: Mapping[str, Any]) -> str:
    return str(_rope(options).get("rope_type", _rope(options).get("type", "default")))
