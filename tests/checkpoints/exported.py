"""Results with a chosen model and error, and exports run with Flax and Orbax alone."""

import functools
import json

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import linen

import jax_extract as jx
from benchmarks.targets import arrays_of
from results.stored import result_with  # noqa: F401


def with_noise(model, error, seed=0):
    """The model with this relative error in every entry, as a dense recovery leaves it."""
    rng = np.random.default_rng(seed)
    arrays = arrays_of(model).items()
    return jx.Attention(**{n: a * (1 + error * rng.normal(size=a.shape)) for n, a in arrays})


@functools.partial(jax.jit, static_argnames="layer")
def applied(layer, variables, X):
    return layer.apply(variables, X)


def run_exported(folder, X, module=linen.MultiHeadDotProductAttention):
    """The outputs at every position, with the residual term if one was written."""
    with jax.enable_x64(True):
        variables = ocp.StandardCheckpointer().restore(folder)
        layer = module(**json.loads((folder / "module.json").read_text()))
        outputs = np.asarray(applied(layer, variables, X))
    skip = folder / "skip.npy"
    return outputs + X @ np.load(skip) if skip.exists() else outputs


def off(found, wanted):
    """The worst output's RMS error, relative to its own spread."""
    found, wanted = (np.reshape(each, (len(wanted), -1)) for each in (found, wanted))
    return np.max(np.sqrt(np.mean((found - wanted) ** 2, axis=0)) / wanted.std(axis=0))
