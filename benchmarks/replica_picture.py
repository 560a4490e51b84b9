"""The README's picture: every head and unit of Pythia-14m's replica, against the true ones.

python -m benchmarks.replica_picture RESULT PNG
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import jax_extract as jx
from benchmarks.replica_real import PYTHIA
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.running.folding import replica_of
from jax_extract.checkpoints.running.stacks import stack_of


def nearest_errors(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each true row's distance to the found row most like it, as a share of its length."""
    cosines = wanted @ found.T / np.linalg.norm(found, axis=1)
    missed = found[cosines.argmax(axis=1)] - wanted
    return np.linalg.norm(missed, axis=1) / np.linalg.norm(wanted, axis=1)


def centred(array: np.ndarray, *axes: int) -> np.ndarray:
    """LayerNorm hides the mean of what is read or written."""
    for axis in axes:
        array = array - array.mean(axis=axis, keepdims=True)
    return array


def of_units(block: jx.Block) -> np.ndarray:
    mlp = block.mlp
    return np.column_stack([centred(mlp.up.kernel.T, 1), mlp.up.bias, centred(mlp.down.kernel, 1)])


def of_heads(block: jx.Block) -> np.ndarray:
    return centred(block.attention.W, 1, 2).reshape(block.attention.heads, -1)


def draw(replica: jx.Stack, path: str) -> None:
    target = stack_of(open_checkpoint(f"hf:{PYTHIA}"), None, "model")
    truth = replica_of(target.stack, target.params)
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for rows, label, size in [(of_heads, "a head's scores", 30), (of_units, "an MLP unit", 3)]:
        pairs = zip(replica.blocks, truth.blocks, strict=True)
        errors = np.stack([nearest_errors(rows(found), rows(wanted)) for found, wanted in pairs])
        places = np.arange(len(errors))[:, None] + np.linspace(-0.35, 0.35, errors.shape[1])
        axes.scatter(places, errors, s=size, label=label)
    axes.set(yscale="log", xlabel="layer", ylabel="relative error of the weights")
    axes.set_title("Pythia-14m from its answers alone, with each part in its own layer")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(jx.load(sys.argv[1]).model, sys.argv[2])
