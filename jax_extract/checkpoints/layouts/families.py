"""What a family of models does that its arrays do not show: norms, positions, scale and wiring.

A family is a class, whose attributes state those facts. A subclass states only what differs. A
family is *declared* if the config names it. Any other is inferred from the names of the arrays.
Where an attribute lists names, they are in one string with spaces between.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_extract.checkpoints.layouts import options
from jax_extract.checkpoints.layouts.config_file import Config, objects_in

PARTS = ("query", "key", "value", "out")
INPUTS = PARTS[:3]


class PreNorm(NamedTuple):
    """A norm beside the attention. The family's other norms are of the same form.

    Attributes:
        name: Its module, beside the layer.
        kind: "layer" or "rms".
        epsilon: Its ε, unless the config gives another as `option`.
        offset: What is added to the stored gain.
        learned: Whether it has a gain at all.
    """

    name: str
    kind: str = "layer"
    epsilon: float = 1e-5
    option: str = ""
    offset: float = 0.0
    learned: bool = True


class Biases(NamedTuple):
    """Which projections have a bias.

    Attributes:
        option: The config's switch for the biases of `parts`.
        default: Whether those have one, if the config lacks the switch.
        others: Whether the remaining projections have one.
    """

    option: str = ""
    default: bool = True
    parts: tuple[str, ...] = PARTS
    others: bool = True


NO_BIASES = Biases(parts=(), others=False)


class MLP(NamedTuple):
    """The modules of a block's MLP, with | between names that have changed over time.

    Attributes:
        norm: The norm in front of it, which may be the attention's own.
        gate: If this is `up`, one matrix holds the gate and then the other half.
    """

    norm: str
    up: str
    down: str
    gate: str | None = None


class Table(NamedTuple):
    """The array that holds a bias for each bucket of distances, as in T5.

    Attributes:
        heads_first: Whether it is [heads, buckets], and not the other way round.
        buckets: Their number, if the family fixes it.
    """

    name: str
    heads_first: bool = False
    buckets: int | None = None


class Rope(NamedTuple):
    """Rotary positions.

    Attributes:
        base: The base of the angles, unless the config gives another as `base_option`.
        share: The share of a head's dimensions that rotate, unless the config gives another as
            `share_option`. With None they all do, and a config that says otherwise is refused.
        scalings: The values of `rope_type` that are read.
        dimensions: An option that counts the rotating dimensions, with its default. A family that
            has one reads no other option.
        neighbours: Whether neighbouring dimensions make a pair, and not the two halves.
        skips_layers: Whether `no_rope_layers` leaves some layers without.
        local_base: If set, layers with a window have parameters of their own, and this base.
        default_scaling: The parameters that hold if the config gives none.
    """

    base: float = 10_000.0
    base_option: str = "rope_theta"
    share: float | None = None
    share_option: str = "partial_rotary_factor"
    scalings: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    dimensions: tuple[str, int] | None = None
    neighbours: bool = False
    skips_layers: bool = False
    local_base: float | None = None
    default_scaling: tuple[tuple[str, Any], ...] = ()


class Window(NamedTuple):
    """A sliding window, whose length is the option `sliding_window`.

    Attributes:
        layers: Which have it: "all", the "later" ones from `max_window_layers` on, those with
            "no rotary" positions, or "most". The middle two need `use_sliding_window`. All but the
            first give way to a list in `layer_types`.
        period: With "most", one layer in so many has none, unless `period_option` says otherwise.
    """

    default: int | None = None
    layers: str = "all"
    period: int = 2
    period_option: str = ""


class Family:
    """Plain attention, of which nothing more is known. An instance belongs to one config."""

    is_declared = False  # Whether the config names this family, so that nothing is assumed.
    layouts: Sequence[Any] = ()  # If it does, the only layouts in which the model may be saved.
    note = ""  # What is taken for granted, for the user to check.

    # The attention.
    biases = Biases()
    rotary: Rope | None = None
    table: Table | None = None
    window: Window | None = None
    alibi = False  # Whether scores fall in proportion to distance, as in Falcon.
    unscaled = False  # Whether scores go without 1/√k.
    scaled_by_depth = False  # Whether the scores of layer i are divided by i + 1 too.
    one_key_head = False  # Whether all the queries share one key and one value.
    scale_option = ""  # If set, scores are divided by its root and not by √k.
    default_scale = 256.0
    qk_norm: str | None = None  # RMSNorm at q_norm and k_norm: within each "head", or over "all".
    score_cap: float | None = None
    sinks = False  # Whether the array `sinks` holds one more score for each head.

    # The rest of a block.
    norm: PreNorm | None = None  # None if no one norm is known to stand in front.
    post_norm = False  # Whether the norms are known to come after their layers.
    norm_after: PreNorm | None = (
        None  # One on the attention's output. Its name is within the block.
    )
    norm_takes_residual = False  # Whether that norm comes after the residual connection is added.
    mlp: MLP | None = None  # None if the wiring of a block is not known.
    mlp_biases = Biases()
    activation: str | None = "gelu"  # The default. With None, the user is asked.
    gelu_means = "gelu"  # What the library runs if the config says "gelu".
    parallel = False  # Whether the MLP reads the block's input, and not the attention's output.
    gains = ""  # The vectors that multiply the outputs of the attention and of the MLP.

    # The modules beside the blocks.
    final_norm = ""  # Without it, the whole model is not read.
    position_embeddings = ""

    # The options that may give each size, or the activation. In a declared model the first wins.
    heads_options = options.HEAD_COUNTS
    key_heads_options = ""
    head_size_options = "head_dim"
    width_options = ""
    layers_options = ""
    activation_options = options.ACTIVATIONS

    # Why the family is not read: in any scope, or from `normed`, `block` or `model` upwards.
    refusal: str | None = None
    norm_refusal = ""
    block_refusal = ""
    model_refusal = ""
    chosen_by = ""  # For messages: the option that moved or changed the norm.

    def __init__(self, config: Config, option: str = "", name: str = "") -> None:
        """Makes the family of a config, whose `option` declares the model `name` if any does."""
        self.config = config
        self.option = option
        self.name = name
        self.known: set[str] = set()  # The options of a declared model that are understood.

    @property
    def further_arrays(self) -> tuple[tuple[str, ...], ...]:
        """The keys, within a layer, of its norms on queries and keys and of its sinks."""
        norms = (("q_norm", "weight"), ("k_norm", "weight")) if self.qk_norm else ()
        return (*norms, ("sinks",)) if self.sinks else norms

    def stated(self, names: str) -> list[tuple[str, Config]]:
        """Returns each of these options that the config has, with the part that holds it.

        A declared model has its options at the top. Any other config is searched at every depth.
        """
        top = self.config.options
        objects = [top] if self.is_declared else objects_in(top)
        parts = [self.config._replace(options=each) for each in objects]
        return [(name, part) for part in parts for name in names.split() if name in part.options]
