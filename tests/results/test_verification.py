"""A result is verified against the checkpoint that it came from, and against no other."""

import numpy as np
import pytest

from benchmarks.targets import flax_truth, flax_weights, gaussian
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.verification import verify_result
from results.stored import result_with, stack


@pytest.mark.parametrize("seed", [0, 1])
def test_only_the_checkpoints_own_layer_agrees(seed, checkpoint):
    readout = np.arange(6.0)
    model = flax_truth(flax_weights(6, 2, 3, seed), readout)
    result = result_with(model, arrays={"readout": readout})
    found = verify_result(result, open_checkpoint(checkpoint))
    assert (found.ok, found.residual < 1e-13, found.error < 1e-13) == (seed == 0,) * 3
    assert (found.queries, found.digits) == (24, 36)


@pytest.mark.parametrize(
    ("model", "words"),
    [(None, "no model"), (stack().blocks[0], "no model"), (gaussian(5, 1, 0), "width 5")],
)
def test_a_result_that_cannot_be_the_layers(model, words, checkpoint):
    with pytest.raises(ValueError, match=words):
        verify_result(result_with(model), open_checkpoint(checkpoint))
