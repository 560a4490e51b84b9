"""The heads' scores, one head at a time, by the stages that unmixing has for them."""

from collections.abc import Sequence

import numpy as np

from jax_extract.methods.by_value.border import with_columns, with_rows
from jax_extract.methods.by_value.marking import Marked
from jax_extract.methods.by_value.section import Section
from jax_extract.methods.stages.belief import Scores
from jax_extract.methods.stages.biases import read_biases
from jax_extract.methods.stages.drift import with_drift
from jax_extract.methods.stages.packing import Packing, turns_with_distance
from jax_extract.methods.stages.reach import find_reach
from jax_extract.methods.stages.scores import first_reading
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions

_SLOTS = 4
"""Tokens in a sequence that shows the biases. One of them only fixes the constant."""


def read_scores(sphere: Section, values: np.ndarray) -> Scores:
    section, heads = sphere.during("probes").without(values), list(range(len(values)))
    noise = section.typical_shift()

    def marked(heads: list[int]) -> Marked:
        return Marked.of(section, values, heads).but(noise=noise).with_best_step()

    reach, window = find_reach(marked(heads))
    readers = [marked([head]) for head in heads]
    packings, soft = [each.packing() for each in readers], min(each.step for each in readers)
    # A slow turn that a weak head hides shows on a strong one.
    rotary = any(turns_with_distance(each, reach) for each in packings)
    found, rank = [], max(sphere.view.width // len(heads), 2)
    for packing in packings:
        ranked = packing._replace(reader=packing.reader.but(ranks=np.array([rank])))
        found.append(_read_head(ranked, section, rotary, reach))
        # Heads have one size as a rule, so the largest so far is the best guess at the next.
        rank = max(each.scoring.right.shape[1] for each in found)
    scores = with_rows(section.during("border"), values, _side_by_side(found), soft)
    return scores._replace(positions=scores.positions.but(window=window))


def _read_head(packing: Packing, section: Section, rotary: bool, reach: int) -> Scores:
    _, scores = first_reading(packing, rotary, reach)
    slots = min(_SLOTS, reach - 1)
    far = packing.during("distances")._replace(distances=1 + np.arange(slots), most=slots)
    scores = with_drift(far, read_biases(far, scores))
    return with_columns(packing.during("border"), section, scores)


def _side_by_side(heads: Sequence[Scores]) -> Scores:
    def stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Padded with zeros to the largest."""
        shape = np.max([each.shape for each in arrays], axis=0)
        gaps = (np.stack([0 * shape, shape - each.shape], axis=1) for each in arrays)
        return np.concatenate(list(map(np.pad, arrays, gaps)))

    scoring, positions, sizes, errors, reach = zip(*heads, strict=True)
    arrays = ((each.angles, each.key_bias, each.table, each.slope) for each in positions)
    angles, key_bias, table, slope = zip(*arrays, strict=True)
    if (listed := max(each.shape[1] for each in table)) > 1:
        table = tuple(each.bias(np.arange(listed)) for each in positions)
    return Scores(
        Factored(*map(stacked, zip(*scoring, strict=True))),
        Positions(stacked(angles), stacked(key_bias), stacked(table), stacked(slope)),
        stacked(sizes),
        stacked(errors),
        reach[0],
    )
