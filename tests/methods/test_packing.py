"""Packing many tokens into a query saves queries, and may not cost a head."""

import jax_extract as jx
from benchmarks.sublayers import as_target, random_layer
from jax_extract.methods.stages import method


def test_a_head_that_packing_loses_is_read_again_without_it(monkeypatch):
    finished, tokens = method.finished, []

    def losing_a_head_at_first(design, *arguments):
        scores = finished(design, *arguments)
        tokens.append(design.tokens)
        if len(tokens) > 1:
            return scores
        keys, errors = scores.keys.copy(), scores.errors.copy()
        keys[0] /= 2
        errors[0] = scores.sizes[0]
        return scores.but(keys=keys, errors=errors)

    monkeypatch.setattr("jax_extract.methods.stages.design._WORTH_PACKING", 0)
    monkeypatch.setattr(method, "finished", losing_a_head_at_first)
    oracle, truth = as_target(*random_layer(96, 2, 0, "layer"), "float64")
    result = jx.extract(oracle, jx.Unmixing(), seed=0)
    packed, unpacked = tokens
    assert packed > unpacked
    assert jx.compare(result.model, truth) < 1e-8
