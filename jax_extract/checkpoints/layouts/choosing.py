"""Which of the layouts that fit a layer's arrays is the one that it was saved in."""

import math

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.axes import Outline, Stacking, outlines
from jax_extract.checkpoints.layouts.config import Declaration, declared_name, declaring_option
from jax_extract.checkpoints.layouts.finding import Site
from jax_extract.checkpoints.layouts.known import NAMING, UNCONFIRMED, Layout, layouts_of


def layout_at(site: Site, declared: Declaration, assume: Assumptions) -> tuple[Layout, Outline]:
    """Return the one way to read the site. A declared model is read in its own layouts alone."""
    if declared.family is None or assume.out:
        return _only_reading(site, assume)
    own = [layout for layout in site.layouts if layout in layouts_of(declared.family)]
    if not own:
        option = declaring_option(declared.config.options)
        raise CheckpointError(
            f"its arrays are not named as those of the {option} "
            f"{declared_name(declared.config.options)!r} are; if the config is not this layer's, "
            "give --assume ignore=config.json"
        )
    fitting = [(layout, each) for layout in own for each in outlines(layout, site.own)]
    return _only_reading(site._replace(layouts=own, readings=fitting), assume)


def require_known_order(layout: Layout, model_type: str, assume: Assumptions) -> None:
    """Refuse to guess the order within an unknown model's fused matrix from its name."""
    first = layout.arrays[0]
    if first.parts == 1 or layout.name in ("named", "torch") or assume.layout:
        return
    fused, out = (f"{'.'.join(each.kernel)}:{','.join(each.axes)}" for each in layout.arrays[:2])
    raise CheckpointError(
        f"nothing records how {model_type!r} orders the queries, keys and values in its fused "
        f"matrix; name its axes, as in --assume qkv={fused} --assume out={out}, where 3Hk has all "
        "the queries first and H3k each head's three together"
    )


def _only_reading(site: Site, assume: Assumptions) -> tuple[Layout, Outline]:
    if not site.layouts:
        raise CheckpointError(f"its layout is not known; {NAMING}")
    readings, axis = site.readings, assume.scan_axis
    if not readings:
        raise CheckpointError(_misfit(site))
    if axis is None and readings[0][0].name in ("t5x", "maxtext"):
        axis = 1 if len(readings) > 1 else None  # MaxText and T5X scan on their second axis.
    readings = [
        (layout, outline)
        for layout, outline in readings
        if axis in (None, outline.stacking.start) or not outline.stacking.lengths
    ]
    if assume.scan_axis is not None:
        readings = [each for each in readings if each[1].stacking.lengths] or readings
    # Where head axes fit, a stack of flat matrices does only by a coincidence of sizes.
    readings = [each for each in readings if each[1].sizes] or readings
    # Two readings are one if the axes between which they differ have length 1.
    distinct = {
        (layout.arrays, o.width, o.inner, o.sizes, _moves(o.stacking)) for layout, o in readings
    }
    if not readings:
        raise CheckpointError(f"its arrays are not stacked on axis {axis}")
    if len(distinct) > 1 and len({layout.arrays for layout, _ in readings}) == 1:
        raise CheckpointError(
            "its layers may be stacked on the first axis or on the second; give --assume "
            "scan_axis=0 (Flax's default) or scan_axis=1"
        )
    if len(distinct) > 1:
        names = " or ".join(f"layout={layout.name}" for layout, _ in readings)
        raise CheckpointError(f"its arrays fit more than one layout; give --assume {names}")
    layout, outline = readings[0]
    # MaxText and T5X have no biases as a rule, and their names are natural ones.
    biased = any(array.bias in site.own for array in layout.arrays)
    like_maxtext = "decoder" in site.prefix and site.prefix[-1] == "self_attention" and not biased
    doubtful = (
        like_maxtext if layout.name == "flax" else biased and layout.name in ("t5x", "maxtext")
    )
    if doubtful and layout.arrays[0].parts == 1 and not assume.layout:
        other = "maxtext" if layout.name == "flax" else layout.name
        qwen = " (and scale=1/√k as a number, for its Qwen2)" if other == "maxtext" else ""
        raise CheckpointError(
            f"its arrays fit both stock Flax and {other}, which scale scores differently; give "
            f"--assume layout=flax or --assume layout={other}{qwen}"
        )
    if layout.name in UNCONFIRMED and assume.layout != layout.name:
        block = layout.family.block
        asked = "; a block also needs --assume activation=gelu or gelu_tanh, as ports differ"
        raise CheckpointError(
            f"its arrays are named as {layout.name}'s, a layout that has not been run against its "
            f"own code; to read them so anyway, give --assume layout={layout.name}"
            f"{asked if block and not block.activation[1] else ''}"
        )
    return layout, outline


def _moves(stacking: Stacking) -> int:
    return stacking.start * (math.prod(stacking.lengths) > 1)


def _misfit(site: Site) -> str:
    whole = [each for each in site.layouts if all(a.kernel in site.own for a in each.arrays)]
    if not whole:
        found = ", ".join("/".join(key) for key in sorted(site.own)[:3])
        return f"its projections hold other arrays ({found}, …); {NAMING}"
    shapes = [site.own[array.kernel].shape for array in whole[0].arrays]
    if any(0 in shape for shape in shapes):
        return "its weights are empty"
    return f"its kernels {shapes} and their biases do not fit together, or are not stacked alike"
