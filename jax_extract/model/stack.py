"""Pre-norm Transformer blocks, and a stack of them, composed from attention and MLPs."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jax_extract.model.attention import Attention
from jax_extract.model.base import Array, Model, require_axes
from jax_extract.model.mlp import MLP, Linear
from jax_extract.model.norm import Norm


class Block(Model):
    """A residual stream to which attention and then an MLP add. Either may be absent.

    Attributes:
        parallel: Whether the MLP reads the block's input, as in GPT-NeoX, and not attention's sum.
    """

    attention: Attention | None
    mlp: MLP | None
    parallel: bool = eqx.field(default=False, static=True)

    def answer(self, X: Array, at: Any = -1) -> Array:
        stream = X[:, at] + self.attention.answer(X, at) if self.attention else X[:, at]
        if self.mlp is None:
            return stream
        return stream + self.mlp.answer((X[:, at] if self.parallel else stream)[:, None])

    @property
    def width(self) -> int:
        return self._parts[0].width

    def describe(self) -> str:
        joint = "; beside " if self.parallel else "; then "
        return joint.join(part.describe() for part in self._parts)

    def require_valid(self) -> None:
        if len({size for part in self._parts for size in (part.width, part.outputs)}) != 1:
            raise ValueError("a block needs attention or an MLP, which read and write one width")

    @property
    def _parts(self) -> list[Attention | MLP]:
        return [part for part in (self.attention, self.mlp) if part]


class Stack(Model):
    """Causal blocks, in the order in which they run.

    Attributes:
        position_embeddings: Learned positions, which are added to the tokens.
        final_norm: The norm after the last block.
        readout: What follows that: the norm's gain and shift, and any unembedding.
    """

    blocks: tuple[Block, ...]
    position_embeddings: Float[Array, "length width"] | None = None
    final_norm: Norm | None = None
    readout: Linear | None = None

    def answer(self, X: Array, at: Any = -1) -> Array:
        if self.position_embeddings is not None:
            X = X + self.position_embeddings[: X.shape[1]]
        for block in self.blocks[:-1]:
            X = block.every_position(X)
        stream = self.blocks[-1].answer(X, at)
        stream = self.final_norm(stream) if self.final_norm else stream
        return self.readout(stream) if self.readout else stream

    @property
    def width(self) -> int:
        return self.blocks[0].width

    def describe(self) -> str:
        return f"{len(self.blocks)} blocks on tokens of width {self.width}"

    def require_valid(self) -> None:
        if len({block.width for block in self.blocks}) != 1:
            raise ValueError("a stack needs at least one block, and all of one width")
        require_axes(
            stream=(np.zeros(self.width), "width"),
            position_embeddings=(self.position_embeddings, "length width"),
            readout=(self.readout and self.readout.kernel, "width outputs"),
        )
