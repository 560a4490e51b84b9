"""The records that say what a family of models does and its arrays do not show.

The rows for Hugging Face's model types are in `model_types.py`, and timm's in `timm_models.py`.
Those here are for code bases that are known by the names of their arrays alone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

PARTS = ("query", "key", "value", "out")
INPUTS = PARTS[:3]


class PreNorm(NamedTuple):
    """The norm in front of the attention. The other norms of the family are of the same form.

    Attributes:
        name: Its module, beside the layer.
        kind: "layer" or "rms".
        default, option: Its ε, and the config's option for that.
        offset: What is added to the stored gain.
        learned: Whether it has a gain at all.
    """

    name: str
    kind: str
    default: float
    option: str = ""
    offset: float = 0.0
    learned: bool = True


class Biases(NamedTuple):
    """Which projections have a bias: the `parts` if the `option` is on, and perhaps the others."""

    option: str = ""
    default: bool = True
    parts: tuple[str, ...] = PARTS
    others: bool = True


NO_BIASES = Biases(parts=(), others=False)


class Block(NamedTuple):
    """What stands beside the attention. Names are below a block, or beside the blocks.

    Attributes:
        norm: The MLP's norm. It may be the attention's own.
        up, down, gate: The MLP's projections, with | between names that have changed over time.
            If `gate` is `up`, one matrix holds the gate and then the other half.
        activation: The config's option, and its default. With none, the user is asked.
        parallel: Whether the MLP reads the block's input, and not the attention's output.
        gains: Vectors by which the outputs of the attention and of the MLP are multiplied.
        final_norm: None if the whole model is not read.
        positions: The learned position embeddings.
        biases: Whether the MLP's projections have them.
        renamed: Activations that the library replaces, each with what it runs instead.
    """

    norm: str
    up: str
    down: str
    activation: tuple[str, str | None]
    gate: str | None = None
    parallel: bool = False
    gains: tuple[str, ...] = ()
    final_norm: str | None = None
    positions: str | None = None
    biases: Biases = Biases()
    renamed: Mapping[str, str] = {}


class Table(NamedTuple):
    """A bias for each bucket of distances. It is the nearest array of this name."""

    name: str
    heads_first: bool = False
    buckets: int | None = None


class Rope(NamedTuple):
    """Rotary positions.

    Attributes:
        base, base_option: The default base of the angles, and its option at the config's top.
        share, share_option: The same for the share of a head that turns. None if all must turn.
        scalings: The values of `rope_type` that are read. With none, the base is fixed too.
        dimensions: An option that counts the turning dimensions, with its default.
        neighbours: Whether neighbouring dimensions turn together, and not the two halves.
        skips_layers: Whether `no_rope_layers` leaves some layers without.
    """

    base: float = 10_000.0
    base_option: str = "rope_theta"
    share: float | None = None
    share_option: str = "partial_rotary_factor"
    scalings: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    dimensions: tuple[str, int] | None = None
    neighbours: bool = False
    skips_layers: bool = False


class Window(NamedTuple):
    """A sliding window, whose length is the option `sliding_window`.

    Attributes:
        layers: Which have it. Unless that is "all", it needs `use_sliding_window`, and
            `layer_types` may list them. Otherwise they are the "later" ones, from
            `max_window_layers` on, or the "unturned" ones, which have no rotary positions.
    """

    default: int | None = None
    layers: str = "all"


class Sizes(NamedTuple):
    """The options that give a stack's sizes. Of several spellings, the first that is given wins."""

    heads: tuple[str, ...] = ("num_attention_heads",)
    width: tuple[str, ...] = ("hidden_size",)
    layers: tuple[str, ...] = ("num_hidden_layers",)
    key_heads: tuple[str, ...] = ()
    head_size: tuple[str, ...] = ()


class Variant(NamedTuple):
    """The fields of a family that `change` when its switches have the values in `when`."""

    when: Mapping[str, Any]
    change: Mapping[str, Any]


class Family(NamedTuple):
    """One kind of model.

    Attributes:
        norm: None if no one norm is known to stand in front.
        block: None if the wiring of a block is not known.
        post_norm: Whether the norms are known to come after their layers.
        alibi: Whether scores fall in proportion to distance, as in Falcon.
        unscaled: Whether scores go without 1/√k.
        scaled_by_depth: Whether the scores of layer i are divided by i + 1 too.
        note: What is taken for granted of a code base, for the user to check.
        projections: The keys in `known.DECLARED_LAYOUTS` of the ways in which it is saved. Only a
            family that a config declares has any, and only such a one uses the fields that follow.
        decoder_sizes: The sizes of the decoder, if the model has an encoder too.
        one_key_head: Whether all the queries share one key and one value.
        switches: The options that choose among the `variants`, with their defaults.
        variants: Each one that applies is applied, in order.
        chosen_by: The options that made the last of them apply, for messages.
        no_effect: Options of its own that change nothing in any scope, with spaces between.
        refusals: Why a scope is not read, by the narrowest such scope.
    """

    norm: PreNorm | None = None
    block: Block | None = None
    post_norm: bool = False
    rotary: Rope | None = None
    table: Table | None = None
    alibi: bool = False
    window: Window | None = None
    unscaled: bool = False
    scaled_by_depth: bool = False
    note: str = ""
    projections: tuple[str, ...] = ()
    biases: Biases = Biases()
    sizes: Sizes = Sizes()
    decoder_sizes: Sizes | None = None
    one_key_head: bool = False
    switches: Mapping[str, Any] = {}
    variants: tuple[Variant, ...] = ()
    chosen_by: str = ""
    no_effect: str = ""
    refusals: Mapping[str, str] = {}

    @property
    def is_declared(self) -> bool:
        """Whether a config names this family, so that nothing about it has to be assumed."""
        return bool(self.projections)


def layer_norm(name: str, default: float = 1e-5, option: str = "layer_norm_eps") -> PreNorm:
    return PreNorm(name, "layer", default, option)


PLAIN = Family()
"""For arrays that no model type and no code base accounts for."""

_TANH = ("", "gelu_tanh")

NANODO = Family(
    layer_norm("LayerNorm_0", 1e-6), Block("LayerNorm_1", "Mlp_0.Dense_0", "Mlp_0.Dense_1", _TANH)
)
BIG_VISION = NANODO._replace(
    block=Block("LayerNorm_1", "MlpBlock_0.Dense_0", "MlpBlock_0.Dense_1", _TANH)
)
LIKE_BIG_VISION = Family(
    refusals={
        "block": "its blocks look like big_vision's, whose wiring has not been run against that "
        "code; to read them so anyway, give --assume layout=big_vision"
    }
)
# nanoGPT has the exact GELU and build-nanogpt the tanh form, under the same names.
NANOGPT = Family(layer_norm("ln_1"), Block("ln_2", "mlp.c_fc", "mlp.c_proj", ("", None)))
TIMM = Family(layer_norm("norm1", 1e-6, ""), Block("norm2", "mlp.fc1", "mlp.fc2", ("", "gelu")))
UVA = Family(post_norm=True)
MAXTEXT = Family(
    PreNorm("pre_self_attention_layer_norm", "rms", 1e-5),
    Block("post_self_attention_layer_norm", "mlp.wi_1", "mlp.wo", ("", "silu"), "mlp.wi_0"),
    rotary=Rope(),
    unscaled=True,
    note="It is read as MaxText's llama2 block: scale 1, plain rotary positions, and SiLU. Its "
    "other blocks have the same names.",
)
T5X = Family(table=Table("relpos_bias", heads_first=True), unscaled=True)
GEMMA = Family(PreNorm("pre_attention_norm", "rms", 1e-6, offset=1), rotary=Rope())
