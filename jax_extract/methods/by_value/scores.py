"""The heads' scores, one head at a time, by the stages that unmixing has for them."""

import jax
import numpy as np

from jax_extract.methods.by_value.along_values import with_columns, with_rows
from jax_extract.methods.by_value.one_head import HeadReader
from jax_extract.methods.by_value.subsphere import Subsphere
from jax_extract.methods.stages.algebra import stacked
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.biases import read_biases
from jax_extract.methods.stages.positions.drift import with_drift
from jax_extract.methods.stages.positions.probes import find_window, is_rotary
from jax_extract.methods.stages.scores.extension import extend
from jax_extract.methods.stages.scores.subspace import read_subspace

_TOKENS = 4  # In a sequence that shows the biases. One of them only fixes the constant.


def read_scores(sphere: Subsphere, values: np.ndarray) -> Scores:
    """Returns the scores of the heads that have these values v."""
    sphere = sphere.during("probes").without(values)
    noise = sphere.typical_difference()

    def reader_of(*heads: int) -> HeadReader:
        return HeadReader.of(sphere, values, list(heads)).but(noise=noise).with_best_step()

    length, window = find_window(reader_of(*range(len(values))))
    readers = [reader_of(head) for head in range(len(values))]
    designs = [reader.design() for reader in readers]
    # A slow turn that a weak head hides shows on a strong one.
    rotary = any(is_rotary(design, length) for design in designs)
    tokens = min(_TOKENS, length - 1)
    rank = max(sphere.view.width // len(values), 2)
    found = []
    for design in designs:
        design = design.with_reader(ranks=np.array([rank]))
        scores = extend(design, read_subspace(design.during("subspace"), rotary, length))
        far = design.during("distances").but(distances=1 + np.arange(tokens), most_tokens=tokens)
        scores = with_drift(far, read_biases(far, scores))
        found.append(with_columns(design.during("along values"), sphere, scores))
        # Heads have one size as a rule, so the largest so far is the best guess at the next.
        rank = max(each.keys.shape[2] for each in found)
    dual_step = min(reader.step for reader in readers)
    scores = with_rows(sphere.during("along values"), values, _together(found), dual_step)
    return scores.but(positions=scores.positions.but(window=window))


def _together(heads: list[Scores]) -> Scores:
    """Returns the scores of several heads as one, padded with zeros to the highest rank."""
    every = np.arange(max(head.positions.table.shape[1] for head in heads))
    # If one head has a table, the others' slopes are written out as tables too.
    tabled = (head.positions.but(table=head.positions.bias(every)) for head in heads)
    parts = [(head.keys, head.queries, next(tabled), head.errors) for head in heads]
    keys, queries, positions, errors = jax.tree.map(lambda *arrays: stacked(arrays)[:, 0], *parts)
    return heads[0].but(keys=keys, queries=queries, positions=positions, errors=errors)
