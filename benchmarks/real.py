"""Pretrained layers from Hugging Face. Only the full mode runs them, since they are downloaded."""

from pathlib import Path

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Row, Tables, attempt, in_new_process
from jax_extract.checkpoints.running.target import open_target
from jax_extract.methods.isolation.method import unknowns
from jax_extract.results.summary import paper_queries

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def recover(name: str, index: int, dtype: str, method: jx.Interpolation | None = None) -> Row:
    target = open_target(f"hf:{name}", layer=index, seed=FIRST_SEED + index)
    outcome, layer = (
        attempt(target.black_box(dtype), target.truth(), method, seed=FIRST_SEED + index),
        target.layer,
    )
    return {
        "model": name.split("/")[1] + (", interpolation" if method else ""),
        "layer": index,
        "precision": dtype,
        "status": outcome.status,
        "error": outcome.error,
        "estimate": outcome.estimate,
        "queries": outcome.queries,
        "÷ unknowns": outcome.queries / unknowns(layer.width, layer.heads, layer.head_size),
        "paper's ÷ ours": paper_queries(layer.width, layer.heads) / outcome.queries,
        "s": outcome.seconds,
    }


def run(full: bool, out: Path) -> Tables:
    if not full:
        return {}
    tiny = "google/bert_uncased_L-2_H-128_A-2"
    rows = [
        recover(tiny, 0, "float64", jx.Interpolation(heads=2, affine=True)),
        recover(tiny, 0, "float64"),
    ]
    rows += [
        recover(MINILM, index, dtype) for dtype in ("float64", "float32") for index in range(6)
    ]
    row, memory = in_new_process(recover, "openai-community/gpt2", 5, "float64")
    return {"Pretrained layers": [*rows, row | {"peak GB": memory}]}
