"""The search for a sliding window, where rounding nearly hides a far token."""

import pytest

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from jax_extract.methods.stages.design import find_window
from jax_extract.methods.unmixing import method


class Searched(Exception):
    pass


@pytest.mark.parametrize("window", [None, 40])
def test_bfloat16_neither_feigns_a_window_nor_hides_one(window, monkeypatch):
    def search_many_times(reader):
        raise Searched({find_window(reader)[1] for _ in range(60)})

    monkeypatch.setattr(method, "find_window", search_many_times)
    layer, params = random_layer(16, 2, 0, "layer", window=window)
    oracle = jx.Oracle.from_batched(
        lambda X: sublayer(layer, params, X).astype(X.dtype), width=16, outputs=16, dtype="bfloat16"
    )
    with pytest.raises(Searched) as found:
        jx.extract(oracle, jx.Unmixing())
    assert found.value.args[0] == {window}
