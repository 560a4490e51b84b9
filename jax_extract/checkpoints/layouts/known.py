"""The names and axes under which each code base saves a layer. A new layout is a new record.

Axes are words, and a word of several letters is one flat axis, with its first letter slowest:

    d  the width      H  heads        k  the head size
    o  the outputs    3  query, key and value      2  key and value
    F  the heads of the query, the key and the value, one after another
    G  the same heads by group: each group's queries, then its key, then its value

Keys and values may have fewer heads than queries, and values another size than keys.
"""

import re
from typing import NamedTuple

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, key_of
from jax_extract.checkpoints.layouts import families
from jax_extract.checkpoints.layouts.families import Family


class Array(NamedTuple):
    """Keys are below the layer's prefix. A bias has the axes that the kernel gives out."""

    kernel: Key
    axes: tuple[str, ...]
    bias: Key

    @property
    def module(self) -> Key:
        return (
            self.kernel[:-2] if self.kernel[-2:-1] == ("vars",) else self.kernel[:-1] or self.kernel
        )

    @property
    def bias_axes(self) -> tuple[str, ...]:
        return ("o",) if "o" in self.axes else tuple(word for word in self.axes if word != "d")

    @property
    def parts(self) -> int:
        letters = set("".join(self.axes))
        return 3 if letters & {"3", "F", "G"} else 2 if "2" in letters else 1


class Layout(NamedTuple):
    """Attributes:
    arrays: They hold the query, the key, the value and the output, in that order.
    family: What the code base does, where no config declares the model.
    marks: For names that several code bases share: what the keys of this one match.
    beside: Modules within the layer that are no part of its attention.
    """

    name: str
    arrays: tuple[Array, ...]
    family: Family = families.PLAIN
    marks: str | None = None
    beside: tuple[str, ...] = ()


def _arrays(names: str, kernel: str, bias: str, *axes: str) -> tuple[Array, ...]:
    """The first of the `axes` serves every name but the last few."""
    modules = names.split()
    every = [axes[0]] * (len(modules) - len(axes)) + list(axes)
    return tuple(
        Array(key_of(f"{module}{kernel}"), tuple(own.split()), key_of(f"{module}{bias}"))
        for module, own in zip(modules, every, strict=True)
    )


def _flax(names: str, *axes: str) -> tuple[Array, ...]:
    return _arrays(names, ".kernel", ".bias", *(axes or ("d H k", "H k o")))


def _torch(names: str, *axes: str) -> tuple[Array, ...]:
    return _arrays(names, ".weight", ".bias", *(axes or ("Hk d", "o Hk")))


def _hub(names: str, flat: str = "Hk", beside: tuple[str, ...] = ()) -> list[Layout]:
    both = _torch(names, f"{flat} d", "o Hk"), _flax(names, f"d {flat}", "Hk o")
    return [Layout("transformers", arrays, beside=beside) for arrays in both]


_STOCK, _FLAT, _FUSED = "query key value out", ("d Hk", "Hk o"), ("d 3Hk", "Hk o")
_T5X = r"(^|/)relpos_bias/|(^|/)target/(en|de)coder/(layers|(en|de)coder)(_\d+)?/(self_)?attention/"
_MAXTEXT = r"(^|/)params/params/decoder/.*/self_attention/|/pre_self_attention_(layer_)?norm/"

_TIMM = Layout("timm", _torch("qkv proj", "3Hk d", "o Hk"), families.TIMM)

DECLARED_LAYOUTS = {
    "bart": _hub("q_proj k_proj v_proj out_proj"),
    "bert": _hub("self.query self.key self.value output.dense", beside=("output.LayerNorm",)),
    "distilbert": _hub("q_lin k_lin v_lin out_lin"),
    "falcon": _hub("query_key_value dense", "Gk"),
    # GPT-2 keeps its matrices the other way round, in both frameworks. Its ports do not.
    "gpt2": [
        Layout("transformers", _torch("c_attn c_proj", *_FUSED)),
        Layout("transformers", _flax("c_attn c_proj", "3Hk d", "o Hk")),
        *_hub("c_attn c_proj", "3Hk"),
    ],
    "gpt_bigcode": _hub("c_attn c_proj", "Gk"),
    "gpt_neox": _hub("query_key_value dense", "H3k"),
    "llama": _hub("q_proj k_proj v_proj o_proj"),
    "phi": _hub("q_proj k_proj v_proj dense"),
    "phi3": _hub("qkv_proj o_proj", "Fk"),
    "t5": _hub("q k v o"),
    "timm": [_TIMM],
    "vit": _hub("attention.query attention.key attention.value output.dense"),
}
"""How the families that a config can declare are saved, by the names in their `projections`."""

LAYOUTS = [
    Layout("t5x", _flax(_STOCK), families.T5X, _T5X),
    Layout("t5x", _flax(_STOCK, *_FLAT), families.T5X, _T5X),
    Layout("maxtext", _flax(_STOCK), families.MAXTEXT, _MAXTEXT),
    Layout("maxtext", _flax("qkv_proj out", "d F k", "H k o"), families.MAXTEXT),
    # big_vision's attention is stock Flax, so only the wiring of its blocks has to be asked for.
    Layout("flax", _flax(_STOCK), families.LIKE_BIG_VISION, r"/encoderblock(_\d+)?/MlpBlock_0/"),
    Layout("flax", _flax(_STOCK)),
    Layout("flax", _flax(_STOCK, *_FLAT)),
    Layout("big_vision", _flax(_STOCK), families.BIG_VISION),
    Layout("nanodo", _flax("query key value attn_out_proj"), families.NANODO),
    Layout("keras", _flax("query key value attention_output")),
    *(
        Layout("keras", _arrays(names, "_dense.vars.0", "_dense.vars.1", "d H k", "H k o"))
        for names in ("query key value output", "_query _key _value _output")
    ),
    *(
        Layout("gemma", _arrays(names, kernel, bias, *axes, "H k o"), families.GEMMA)
        for kernel, bias in ((".w", ".b"), (".kernel", ".bias"))  # The second is Flax's example.
        for names, *axes in (
            ("qkv_einsum attn_vec_einsum", "3 H d k"),
            ("q_einsum kv_einsum attn_vec_einsum", "H d k", "2 H d k"),
        )
    ),
    Layout("haiku", _arrays("query key value linear", ".w", ".b", *_FLAT)),
    Layout("equinox", _torch("query_proj key_proj value_proj output_proj")),
    Layout("nanogpt", _flax("c_attn c_proj", *_FUSED), families.NANOGPT),
    Layout("nanogpt", _torch("c_attn c_proj", "3Hk d", "o Hk"), families.NANOGPT),
    Layout("uva", _flax("qkv_proj o_proj", "d H3k", "Hk o"), families.UVA),
    Layout("torch", _arrays("in_proj", "_weight", "_bias", "3Hk d") + _torch("out_proj", "o Hk")),
    _TIMM,
    Layout(
        "transformer_lens",
        tuple(
            Array(
                (f"W_{part}",), ("H", "k", "o") if part == "O" else ("H", "d", "k"), (f"b_{part}",)
            )
            for part in "QKVO"
        ),
    ),
    *(
        layout
        for name in ("bert", "vit", "distilbert", "gpt_neox", "t5", "llama", "bart", "gpt2")
        for layout in DECLARED_LAYOUTS[name]
    ),
]

UNCONFIRMED = ("big_vision", "nanodo", "nanogpt", "t5x", "uva")
"""These have not been run against their own code bases, so they are read only on request."""

NAMING = (
    "name its arrays and their axes, as in --assume query=wq.weight:Hk,d for each of query, key, "
    "value and out"
)


def layouts_of(family: Family) -> list[Layout]:
    """Return the layouts in which a declared family is saved."""
    return [layout for name in family.projections for layout in DECLARED_LAYOUTS[name]]


def known_layouts(assume: Assumptions, declared: Family | None) -> list[Layout]:
    """Return the layout that the user describes, or else the `declared` and the allowed."""
    names = list(dict.fromkeys(layout.name for layout in LAYOUTS))
    if assume.layout and assume.layout not in names:
        raise CheckpointError(
            f"there is no layout {assume.layout!r}; choose from {', '.join(names)}"
        )
    chosen = [each._replace(marks=None) for each in LAYOUTS if each.name == assume.layout]
    given = {
        n: assume.given[n] for n in ("qkv", "query", "key", "value", "out") if n in assume.given
    }
    if not given:
        own = layouts_of(declared) if declared else []
        return own + [layout for layout in chosen or LAYOUTS if layout not in own]
    if list(given) not in (["qkv", "out"], ["query", "key", "value", "out"]):
        raise CheckpointError("assume the arrays query, key, value and out, or qkv and out")
    return [Layout("named", tuple(_named(role, text) for role, text in given.items()))]


def _named(role: str, text: str) -> Array:
    """From KERNEL:AXES, or KERNEL:AXES:BIAS."""
    kernel, axes, bias, *_ = [*text.split(":"), "", ""]
    words, lone = tuple(axes.replace(",", " ").split()), "o" if role == "out" else "d"
    wanted = {"qkv": ("3Hdk", "Fdk", "Gdk"), "out": ("Hko",)}.get(role, ("Hdk",))
    if "".join(sorted("".join(words))) not in wanted or lone not in words or not key_of(kernel):
        example = {"qkv": "qkv.kernel:d,3Hk", "out": "out.kernel:Hk,o"}.get(role, "wq.weight:Hk,d")
        raise CheckpointError(
            f"{role} must be an array's name and its axes, such as {example}, not {text!r}"
        )
    bias = bias or re.sub(r"(kernel|weight)?$", "bias", kernel, count=1)
    return Array(key_of(kernel), words, key_of(bias))
