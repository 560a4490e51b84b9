"""Pre-norm Transformer blocks, and a stack of them, composed from attention and MLPs."""

import itertools
import sys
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
        residual: Whether the input is added to the answer. Only a lone MLP may go without.
    """

    attention: Attention | None
    mlp: MLP | None
    parallel: bool = eqx.field(default=False, static=True)
    residual: bool = eqx.field(default=True, static=True)

    def answer(self, X: Array, at: Any = -1) -> Array:
        if self.mlp and not self.residual:
            return self.mlp.answer(X, at)
        stream = X[:, at] + self.attention.answer(X, at) if self.attention else X[:, at]
        if self.mlp is None:
            return stream
        return stream + self.mlp.answer((X[:, at] if self.parallel else stream)[:, None])

    @property
    def width(self) -> int:
        return self._parts[0].width

    def describe(self) -> str:
        joint = ", beside " if self.parallel else ", and then "
        words = joint.join(part.describe() for part in self._parts)
        return words if self.residual else f"{words}, with no residual connection"

    def require_valid(self) -> None:
        sizes = {size for part in self._parts for size in (part.width, part.outputs)}
        is_lone_mlp = self.mlp is not None and self.attention is None
        if not (len(sizes) == 1 if self.residual else is_lone_mlp):
            raise ValueError("a block needs attention or an MLP, which read and write one width")

    @property
    def outputs(self) -> int:
        """The length of an answer."""
        return self._parts[-1].outputs or 1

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
            if X.shape[1] > self.longest:
                raise ValueError(f"the model has only {self.longest} positions")
            X = X + self.position_embeddings[: X.shape[1]]
        for block in self.blocks[:-1]:
            X = block.every_position(X)
        stream = self.blocks[-1].answer(X, at)
        stream = self.final_norm(stream) if self.final_norm else stream
        return self.readout(stream) if self.readout else stream

    @property
    def width(self) -> int:
        return self.blocks[0].width

    @property
    def outputs(self) -> int:
        """The length of an answer."""
        return len(self.readout.bias) if self.readout else self.blocks[-1].outputs

    @property
    def longest(self) -> int:
        """The longest sequence that it answers: as many tokens as it has positions, if any."""
        embeddings = self.position_embeddings
        return sys.maxsize if embeddings is None else embeddings.shape[-2]

    @property
    def layers(self) -> list[Attention]:
        """The blocks' attention, where they have any."""
        return [block.attention for block in self.blocks if block.attention]

    @property
    def mlps(self) -> list[MLP]:
        """The blocks' MLPs, where they have one."""
        return [block.mlp for block in self.blocks if block.mlp]

    def describe(self) -> str:
        """Returns the blocks and what surrounds them, in words. Like blocks are said once."""
        runs = itertools.groupby(block.describe() for block in self.blocks)
        words = [f"{_counted(len(list(run)), 'block')} of {each}" for each, run in runs]
        if self.position_embeddings is not None:
            words.insert(0, f"learned positions for {self.longest:,} tokens")
        if self.final_norm:
            words.append(f"a final {self.final_norm.describe()}")
        if self.outputs != self.width:
            words.append(f"{self.outputs:,} outputs")
        return "; then ".join(words)

    def require_valid(self) -> None:
        passed_on = [block.outputs for block in self.blocks[:-1]]
        if len({*passed_on, *(block.width for block in self.blocks)}) != 1:
            raise ValueError("a stack needs at least one block, and all of one width")
        require_axes(
            stream=(np.zeros((self.width, self.blocks[-1].outputs)), "width last"),
            position_embeddings=(self.position_embeddings, "length width"),
            readout=(self.readout and self.readout.kernel, "last outputs"),
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
