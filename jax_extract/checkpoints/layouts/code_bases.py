"""The layouts: the names and axes under which each code base saves a layer.

Axes are words. A word of several letters is one flat axis, whose first letter is the slowest:

    d  the width      H  heads        k  the head size
    o  the outputs    3  query, key and value      2  key and value
    F  the heads of the query, the key and the value, one after another
    G  the same heads by group: each group's queries, then its key, then its value

Keys and values may have fewer heads than queries, and values another size than keys.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, key_of
from jax_extract.checkpoints.layouts.families import MLP, PARTS, Family, PreNorm, Rope, Table


class Projection(NamedTuple):
    """The keys of a kernel and its bias, below the layer's prefix, and the kernel's axes."""

    kernel: Key
    axes: tuple[str, ...]
    bias: Key

    @property
    def bias_axes(self) -> tuple[str, ...]:
        """The axes that the kernel gives out."""
        return ("o",) if "o" in self.axes else tuple(word for word in self.axes if word != "d")

    @property
    def parts(self) -> int:
        """How many of the query, the key, the value and the output it holds."""
        letters = set("".join(self.axes))
        return 3 if letters & {"3", "F", "G"} else 2 if "2" in letters else 1


class Layout(NamedTuple):
    """One way to save a layer.

    Attributes:
        projections: They hold the query, the key, the value and the output, in that order.
        family: What the code base does, where no config declares the model.
        signature: For names that several code bases share: a pattern that some key of this one's
            checkpoints matches.
        unrelated: A module within the layer that is no part of its attention.
    """

    name: str
    projections: tuple[Projection, ...]
    family: type[Family] = Family
    signature: str = ""
    unrelated: Key | None = None

    @property
    def modules(self) -> list[Key]:
        """The module that holds each kernel, or the kernel itself if it lies right in the layer.

        Keras puts one more name, `vars`, between a module and its arrays.
        """
        kernels = (each.kernel for each in self.projections)
        return [key[:-2] if key[-2:-1] == ("vars",) else key[:-1] or key for key in kernels]

    @property
    def holders(self) -> dict[str, tuple[Projection, int]]:
        """For each part, the projection that holds it, and its place among the parts there."""
        places = [(each, place) for each in self.projections for place in range(each.parts)]
        return dict(zip(PARTS, places, strict=True))


# What each code base does that its arrays do not show.


class _NanoDO(Family):
    norm = PreNorm("LayerNorm_0", epsilon=1e-6)
    mlp = MLP("LayerNorm_1", "Mlp_0.Dense_0", "Mlp_0.Dense_1")
    activation = "gelu_tanh"


class _BigVision(_NanoDO):
    mlp = MLP("LayerNorm_1", "MlpBlock_0.Dense_0", "MlpBlock_0.Dense_1")


class _LikeBigVision(Family):
    """big_vision's attention is stock Flax, so only the wiring of its blocks is asked for."""

    block_refusal = (
        "its blocks look like big_vision's, whose wiring has not been run against that code; to "
        "read them so anyway, give --assume layout=big_vision"
    )


class _NanoGPT(Family):
    norm = PreNorm("ln_1")
    mlp = MLP("ln_2", "mlp.c_fc", "mlp.c_proj")
    activation = None  # nanoGPT has the exact GELU, and build-nanogpt the tanh form.


class _Timm(Family):
    norm = PreNorm("norm1", epsilon=1e-6)
    mlp = MLP("norm2", "mlp.fc1", "mlp.fc2")


class _UvA(Family):
    post_norm = True


class _MaxText(Family):
    norm = PreNorm("pre_self_attention_layer_norm", "rms")
    mlp = MLP("post_self_attention_layer_norm", "mlp.wi_1", "mlp.wo", gate="mlp.wi_0")
    activation = "silu"
    rotary = Rope()
    unscaled = True
    note = (
        "It is read as MaxText's llama2 block: scale 1, plain rotary positions, and SiLU. Its "
        "other blocks have the same names."
    )


class _T5X(Family):
    table = Table("relpos_bias", heads_first=True)
    unscaled = True


class _Gemma(Family):
    norm = PreNorm("pre_attention_norm", "rms", 1e-6, offset=1)
    rotary = Rope()


def _saved(modules: str, keys: tuple[str, str], *axes: str) -> tuple[Projection, ...]:
    """Returns projections for some modules, whose names have spaces between.

    Args:
        keys: Those of a kernel and of a bias, with {} for the module's name.
        axes: Those of each kernel in turn. The first serves as many kernels as it has to.
    """
    names = modules.split()
    kernel, bias = keys
    every = [axes[0]] * (len(names) - len(axes)) + list(axes)
    return tuple(
        Projection(key_of(kernel.format(name)), tuple(words.split()), key_of(bias.format(name)))
        for name, words in zip(names, every, strict=True)
    )


def _flax(modules: str, *axes: str) -> tuple[Projection, ...]:
    return _saved(modules, ("{}.kernel", "{}.bias"), *(axes or _BY_HEAD))


def _torch(modules: str, *axes: str) -> tuple[Projection, ...]:
    return _saved(modules, ("{}.weight", "{}.bias"), *(axes or ("Hk d", "o Hk")))


def hf_layouts(modules: str, inner: str = "Hk", unrelated: Key | None = None) -> list[Layout]:
    """Returns a layout of `transformers` as PyTorch saves it, and as Flax does.

    Args:
        inner: The flat axis that the queries, keys and values come out on.
    """
    both = _torch(modules, f"{inner} d", "o Hk"), _flax(modules, f"d {inner}", "Hk o")
    return [Layout("transformers", each, unrelated=unrelated) for each in both]


_STOCK = "query key value out"  # The modules of Flax's own attention.
_W_B = ("{}.w", "{}.b")  # What Haiku and Gemma call a kernel and a bias.
_HDF5 = ("{}_dense.vars.0", "{}_dense.vars.1")  # The same in Keras's HDF5 files.
_BY_HEAD = ("d H k", "H k o")
_FLAT = ("d Hk", "Hk o")
_T5X_LAYER = r"target/(en|de)coder/(layers|(en|de)coder)(_\d+)?/(self_)?attention"
_T5X_KEYS = rf"(^|/)(relpos_bias|{_T5X_LAYER})/"
_MAXTEXT_KEYS = r"(^|/)params/params/decoder/.*/self_attention/|/pre_self_attention_(layer_)?norm/"
_GEMMA_FUSED = ("3 H d k", "H k o")
_GEMMA_GROUPED = ("H d k", "2 H d k", "H k o")

# The layouts that several model types share, or that are also read without a config.
BART = hf_layouts("q_proj k_proj v_proj out_proj")
BERT = hf_layouts("self.query self.key self.value output.dense", unrelated=("output", "LayerNorm"))
DISTILBERT = hf_layouts("q_lin k_lin v_lin out_lin")
GPT_NEOX = hf_layouts("query_key_value dense", "H3k")
LLAMA = hf_layouts("q_proj k_proj v_proj o_proj")
T5 = hf_layouts("q k v o")
VIT = hf_layouts("attention.query attention.key attention.value output.dense")
TIMM = Layout("timm", _torch("qkv proj", "3Hk d", "o Hk"), _Timm)
# GPT-2 keeps its matrices the other way round, in both frameworks. Its ports do not.
GPT2 = [
    Layout("transformers", _torch("c_attn c_proj", "d 3Hk", "Hk o")),
    Layout("transformers", _flax("c_attn c_proj", "3Hk d", "o Hk")),
    *hf_layouts("c_attn c_proj", "3Hk"),
]

# Of several with the same projections, the first whose signature matches is taken.
_LAYOUTS = [
    Layout("t5x", _flax(_STOCK), _T5X, _T5X_KEYS),
    Layout("t5x", _flax(_STOCK, *_FLAT), _T5X, _T5X_KEYS),
    Layout("maxtext", _flax(_STOCK), _MaxText, _MAXTEXT_KEYS),
    Layout("maxtext", _flax("qkv_proj out", "d F k", "H k o"), _MaxText),
    Layout("flax", _flax(_STOCK), _LikeBigVision, r"/encoderblock(_\d+)?/MlpBlock_0/"),
    Layout("flax", _flax(_STOCK)),
    Layout("flax", _flax(_STOCK, *_FLAT)),
    Layout("big_vision", _flax(_STOCK), _BigVision),
    Layout("nanodo", _flax("query key value attn_out_proj"), _NanoDO),
    Layout("keras", _flax("query key value attention_output")),
    Layout("keras", _saved("query key value output", _HDF5, *_BY_HEAD)),
    Layout("keras", _saved("_query _key _value _output", _HDF5, *_BY_HEAD)),
    Layout("gemma", _saved("qkv_einsum attn_vec_einsum", _W_B, *_GEMMA_FUSED), _Gemma),
    Layout("gemma", _saved("q_einsum kv_einsum attn_vec_einsum", _W_B, *_GEMMA_GROUPED), _Gemma),
    Layout("gemma", _flax("qkv_einsum attn_vec_einsum", *_GEMMA_FUSED), _Gemma),
    Layout("gemma", _flax("q_einsum kv_einsum attn_vec_einsum", *_GEMMA_GROUPED), _Gemma),
    Layout("haiku", _saved("query key value linear", _W_B, *_FLAT)),
    Layout("equinox", _torch("query_proj key_proj value_proj output_proj")),
    Layout("nanogpt", _flax("c_attn c_proj", "d 3Hk", "Hk o"), _NanoGPT),
    Layout("nanogpt", _torch("c_attn c_proj", "3Hk d", "o Hk"), _NanoGPT),
    Layout("uva", _flax("qkv_proj o_proj", "d H3k", "Hk o"), _UvA),
    Layout("torch", _saved("in_proj_ out_proj.", ("{}weight", "{}bias"), "3Hk d", "o Hk")),
    TIMM,
    Layout("transformer_lens", _saved("Q K V O", ("W_{}", "b_{}"), "H d k", "H k o")),
    *(BERT + VIT + DISTILBERT + GPT_NEOX + T5 + LLAMA + BART + GPT2),
]

# These have not been run against their own code bases, so they are read only on request.
UNCONFIRMED = ("big_vision", "nanodo", "nanogpt", "t5x", "uva")

NAMING_ADVICE = (
    "name its arrays and their axes, as in --assume query=wq.weight:Hk,d for each of query, key, "
    "value and out"
)


def layouts_to_try(assume: Assumptions, declared: Sequence[Layout]) -> list[Layout]:
    """Returns the layout that the user describes, or else the `declared` ones and then the rest."""
    names = dict.fromkeys(layout.name for layout in _LAYOUTS)
    if assume.layout and assume.layout not in names:
        choices = ", ".join(names)
        raise CheckpointError(f"there is no layout {assume.layout!r}; choose from {choices}")
    described = [part for part in ("qkv", *PARTS) if part in assume.given]
    if not described:
        chosen = [each._replace(signature="") for each in _LAYOUTS if each.name == assume.layout]
        return [*declared, *(layout for layout in chosen or _LAYOUTS if layout not in declared)]
    if described not in (["qkv", "out"], list(PARTS)):
        raise CheckpointError("assume the arrays query, key, value and out, or qkv and out")
    return [Layout("named", tuple(_described(part, assume.given[part]) for part in described))]


def _described(part: str, text: str) -> Projection:
    """Returns the projection that the user gives as KERNEL:AXES, or as KERNEL:AXES:BIAS."""
    kernel, axes, bias, *_ = [*text.split(":"), "", ""]
    words = tuple(axes.replace(",", " ").split())
    letters = "".join(sorted("".join(words)))
    allowed = {"qkv": ("3Hdk", "Fdk", "Gdk"), "out": ("Hko",)}.get(part, ("Hdk",))
    outer = "o" if part == "out" else "d"  # This axis is never flattened with another.
    if letters not in allowed or outer not in words or not key_of(kernel):
        example = {"qkv": "qkv.kernel:d,3Hk", "out": "out.kernel:Hk,o"}.get(part, "wq.weight:Hk,d")
        raise CheckpointError(
            f"{part} must be an array's name and its axes, such as {example}, not {text!r}"
        )
    bias = bias or re.sub(r"(kernel|weight)?$", "bias", kernel, count=1)
    return Projection(key_of(kernel), words, key_of(bias))
