"""One number a query, behind a norm or a cap: random layers, and pretrained ones in full mode."""

import dataclasses
import itertools
from pathlib import Path

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Row, Tables, attempt, seeds, summarise
from benchmarks.shipped import GPT2, MINILM, SMOL, target_of
from benchmarks.sublayers import NORMS, as_target, random_layer
from jax_extract.checkpoints.running.readout import choose_readout
from jax_extract.methods.isolation.method import unknowns

WITHIN = {"float64": 1e-8, "float32": 1e-3}
LAYERS = [(GPT2, 2), (GPT2, 7), (SMOL, 10), (MINILM, 3)]


def random_layers(dtype: str, norm: str | None, positions: str, count: int) -> Row:
    targets = ((seed, random_layer(48, 4, seed, norm, positions)) for seed in seeds(count))
    runs = [attempt(*as_target(*layer, dtype, scalar=True), seed=seed) for seed, layer in targets]
    return {"precision": dtype, "norm": norm, "positions": positions} | summarise(
        runs, WITHIN[dtype]
    )


def pretrained(name: str, index: int) -> Row:
    """MiniLM has no norm in front, and gets a cap of twice the natural size in its place."""
    whole, seed = target_of(name, index), FIRST_SEED + index
    layer = whole.layer
    target = dataclasses.replace(whole, readout=choose_readout(None, layer.outputs, seed))
    cap = None if target.norm else 2 * layer.width**0.5
    oracle = jx.Oracle.of(target.black_box("float32"), max_token_norm=cap)
    found = attempt(oracle, target.truth(), seed=seed)
    return {
        "model": name.split("/")[1],
        "layer": index,
        "status": str(found.status),
        "error": found.error,
        "estimate": found.estimate,
        "queries": found.queries,
        "÷ unknowns": found.queries / unknowns(layer.width, layer.heads, layer.head_size),
        "s": found.seconds,
    }


def run(full: bool, out: Path) -> Tables:
    cells = itertools.product(WITHIN, NORMS[1:] if full else NORMS[2:], ("none", "rotary"))
    tables = {
        "Random (48, 4), one number": [random_layers(*cell, 100 if full else 2) for cell in cells]
    }
    if full:
        tables["Pretrained layers, one number in float32"] = [pretrained(*each) for each in LAYERS]
    return tables
