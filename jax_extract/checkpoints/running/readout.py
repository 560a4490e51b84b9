"""The vector through which a layer's outputs are read as one number."""

import numbers
from typing import Any

import numpy as np


def choose_readout(readout: Any, outputs: int, seed: int) -> np.ndarray | None:
    """Returns the vector that a user's choice stands for.

    Args:
        readout: A vector, the index of one output, None for a random unit vector, or "all", for
            which None is returned.
    """
    if isinstance(readout, str):
        if readout != "all":
            raise ValueError(f"readout must be a vector, an index or 'all', not {readout!r}")
        return None
    if readout is None:
        vector = np.random.default_rng(seed).standard_normal(outputs) if outputs > 1 else np.ones(1)
        return vector / np.linalg.norm(vector)
    if isinstance(readout, numbers.Integral):
        if not 0 <= int(readout) < outputs:
            raise ValueError(f"the readout index is {readout}; the outputs are 0 to {outputs - 1}")
        return np.eye(1, outputs, int(readout))[0]
    vector = np.asarray(readout)
    if vector.shape not in ((outputs,), (outputs, 1), (1, outputs)):
        raise ValueError(f"the readout has shape {vector.shape}; the layer needs length {outputs}")
    is_real = vector.dtype.kind not in "cSUmM" and not vector.dtype.names
    if not (is_real and np.isfinite(vector.astype(np.float64)).all()):
        raise ValueError("the readout must hold finite real numbers")
    return vector.astype(np.float64).ravel()
