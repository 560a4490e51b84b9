"""Which way up each plain unit is.

Every activation has σ(z) = σ(−z) + z, so a unit that is upside down differs only by a linear map.
What the heads leave of the fitted linear part is therefore Σ u_j o_jᵀ over just those units, and a
multiple of the identity if there may be a residual connection. One regression names them.
"""

import numpy as np

from jax_extract.methods.replica.slopes import turning
from jax_extract.methods.replica.stream import Stream
from jax_extract.methods.replica.unit_fit import Units
from jax_extract.model.mlp import Linear


def oriented(stream: Stream, units: Units, heads: np.ndarray) -> Units:
    """Turns each plain unit the right way up, so that no linear part is left to the MLP.

    Args:
        heads: The sum of the heads' values, [width, outputs].
    """
    mlp = units.mlp
    may_pass = stream.final_norm or not (stream.norm or stream.outputs != stream.width)
    identity = turning(stream) if may_pass else np.zeros_like(heads)
    left = units.linear - heads
    readers, writers = mlp.up.kernel.T, mlp.down.kernel
    if mlp.gate:
        readers, writers = readers[:0], writers[:0]
    crossed = np.vecdot(readers @ identity, writers)
    between = (readers @ readers.T) * (writers @ writers.T)
    gram = np.block([[between, crossed[:, None]], [crossed, np.sum(identity**2) or 1]])
    products = np.append(np.vecdot(readers @ left, writers), np.sum(left * identity))
    shares = np.linalg.solve(gram, products)
    if not mlp.gate:
        is_turned = shares[:-1] < -1 / 2
        signs = np.where(is_turned, -1, 1)
        down = mlp.down.but(bias=mlp.down.bias + (is_turned * mlp.up.bias) @ writers)
        mlp = mlp.but(up=Linear(mlp.up.kernel * signs, mlp.up.bias * signs), down=down)
    # Without a norm, a residual connection passes the token on at the size at which it was sent.
    passed = shares[-1] if stream.final_norm else stream.size * (shares[-1] > stream.size / 2)
    return Units(mlp, heads + passed * identity)
