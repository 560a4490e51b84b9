"""Which of the layouts that fit a layer's arrays is the one that it was saved in.

Nothing is guessed: if two readings would give different layers, the user is asked.
"""

import math

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.code_bases import NAMING_ADVICE, UNCONFIRMED, Layout
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.finding import Candidate
from jax_extract.checkpoints.layouts.shapes import Match

_UNSCALED_FLAX = ("t5x", "maxtext")  # Both have stock Flax's names, no biases, and scan on axis 1.


def only_match(candidate: Candidate, family: Family, assume: Assumptions) -> Match:
    """Returns the one way to read a layer. A declared model is read in its own layouts alone."""
    prefix, own, layouts, found = candidate
    if family.is_declared and not assume.out:
        layouts = [layout for layout in layouts if layout in family.layouts]
        found = [match for match in found if match.layout in layouts]
        if not layouts:
            raise CheckpointError(
                f"its arrays are not named as those of the {family.option} {family.name!r} are; "
                "if the config is not this layer's, give --assume ignore=config.json"
            )
    if not found:
        raise CheckpointError(_why_none_fits(candidate, layouts))
    match = _unambiguous(found, assume.scan_axis)
    layout = match.layout
    has_biases = any(each.bias in own for each in layout.projections)
    if layout.name == "flax":
        could_be_either = "decoder" in prefix and prefix[-1] == "self_attention" and not has_biases
    else:
        could_be_either = layout.name in _UNSCALED_FLAX and has_biases
    if could_be_either and layout.projections[0].parts == 1 and not assume.layout:
        other = "t5x" if layout.name == "t5x" else "maxtext"
        qwen = " (and scale=1/√k as a number, for its Qwen2)" if other == "maxtext" else ""
        raise CheckpointError(
            f"its arrays fit both stock Flax and {other}, which scale scores differently; give "
            f"--assume layout=flax or --assume layout={other}{qwen}"
        )
    if layout.name in UNCONFIRMED and assume.layout != layout.name:
        asked = "; a block also needs --assume activation=gelu or gelu_tanh, as ports differ"
        raise CheckpointError(
            f"its arrays are named as {layout.name}'s, a layout that has not been run against its "
            f"own code; to read them so anyway, give --assume layout={layout.name}"
            f"{'' if layout.family.activation else asked}"
        )
    return match


def require_known_order(layout: Layout, model_type: str, assume: Assumptions) -> None:
    """Refuses to guess from its name how an unknown model orders its fused matrix."""
    if layout.projections[0].parts == 1 or layout.name in ("named", "torch") or assume.layout:
        return
    qkv, out = (f"{'.'.join(each.kernel)}:{','.join(each.axes)}" for each in layout.projections[:2])
    raise CheckpointError(
        f"nothing records how {model_type!r} orders the queries, keys and values in its fused "
        f"matrix; name its axes, as in --assume qkv={qkv} --assume out={out}, where 3Hk has all "
        "the queries first and H3k each head's three together"
    )


def _unambiguous(found: list[Match], scan_axis: int | None) -> Match:
    """Returns the first match that is stacked as expected, unless another would read otherwise."""
    if scan_axis is not None:
        stacked = [x for x in found if x.stacking.lengths and x.stacking.start == scan_axis]
        found = stacked or [match for match in found if not match.stacking.lengths]
    elif len(found) > 1 and found[0].layout.name in _UNSCALED_FLAX:
        scan_axis = 1
        found = [x for x in found if x.stacking.start == scan_axis or not x.stacking.lengths]
    if not found:
        raise CheckpointError(f"its arrays are not stacked on axis {scan_axis}")
    # Where head axes fit, a stack of flat matrices does only by a coincidence of sizes.
    found = [match for match in found if match.head_size] or found
    if len({match.layout.projections for match in found}) > 1:
        names = " or ".join(f"layout={match.layout.name}" for match in found)
        raise CheckpointError(f"its arrays fit more than one layout; give --assume {names}")
    # What is left differs only in the stacked axis, which is no matter if it has length 1.
    if len(found) > 1 and any(math.prod(match.stacking.lengths) > 1 for match in found):
        raise CheckpointError(
            "its layers may be stacked on the first axis or on the second; give --assume "
            "scan_axis=0 (Flax's default) or scan_axis=1"
        )
    return found[0]


def _why_none_fits(candidate: Candidate, layouts: list[Layout]) -> str:
    own = candidate.own
    kernels = ([own.get(each.kernel) for each in layout.projections] for layout in layouts)
    shapes = [leaf.shape for leaf in next(filter(all, kernels), []) if leaf]
    if not layouts:
        return f"its layout is not known; {NAMING_ADVICE}"
    if not shapes:
        found = ", ".join("/".join(key) for key in sorted(own)[:3])
        return f"its projections hold other arrays ({found}, …); {NAMING_ADVICE}"
    if any(0 in shape for shape in shapes):
        return "its weights are empty"
    return f"its kernels {shapes} and their biases do not fit together, or are not stacked alike"
