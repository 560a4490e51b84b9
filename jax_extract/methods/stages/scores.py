"""The heads' scores, once their values are known: on a core, everywhere, and then polished."""

import numpy as np

from jax_extract.methods.stages.belief import Scores
from jax_extract.methods.stages.biases import read_biases
from jax_extract.methods.stages.columns import Core, yardsticks
from jax_extract.methods.stages.core import lasting_errors, read_core
from jax_extract.methods.stages.drift import with_drift
from jax_extract.methods.stages.effort import NEAR_ENOUGH, goal_for
from jax_extract.methods.stages.extension import extend
from jax_extract.methods.stages.packing import Packing, choose_packing, turns_with_distance
from jax_extract.methods.stages.polish import polish
from jax_extract.methods.stages.reach import find_reach
from jax_extract.methods.stages.weights import VectorReader
from jax_extract.numerics.arithmetic import norms


def read_scores(reader: VectorReader) -> Scores:
    reach, window = find_reach(reader := reader.during("probes"))
    packing = choose_packing(reader, reach)
    core, found = first_reading(packing, turns_with_distance(packing, reach), reach)
    far, sizes = packing.during("distances"), found.sizes
    if np.max(found.errors / sizes) > NEAR_ENOUGH * goal_for(reader.sphere.problem, stages=1):
        # Tokens can be levelled only where the biases are roughly known.
        asked = reach if core.angles.any() else min(packing.most + 2, reach)
        found = found._replace(positions=read_biases(far, found._replace(reach=asked)).positions)
        found = polish(packing.during("polish"), found, sizes * lasting_errors(core, packing))
    found = with_drift(far, read_biases(far, found))
    return found._replace(positions=found.positions.but(window=window))


def first_reading(packing: Packing, rotary: bool, reach: int) -> tuple[Core, Scores]:
    """The core, and the scores everywhere but without their biases."""
    core = read_core(packing.during("core"), rotary, reach)
    (scoring, errors), root = extend(packing, core, reach), len(packing.reader.sphere.basis) ** 0.5
    small = scoring.compact() / root
    sizes = yardsticks(np.hypot(norms(small[..., :-1]) / root, norms(small[..., -1])))
    return core, Scores(scoring, core.positions, sizes, sizes * errors, reach)
