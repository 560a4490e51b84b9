"""A whole block or model of a checkpoint as a black box, and its heads as the truth."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError, Tree, children, finite, key_of
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.config import Config
from jax_extract.checkpoints.layouts.families import Block, PreNorm
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.norms import read_norm
from jax_extract.checkpoints.running.folding import heads_of
from jax_extract.checkpoints.running.target import forward_of, target_of
from jax_extract.engine.blackbox import BlackBox, float_type, from_jax
from jax_extract.model.heads import Heads
from jax_extract_models import Stack

WHOLE_SCOPES = ("block", "model")


_ADVICE = "Wrap the model with Oracle.from_flax or from_torch, and use extract_heads"
_ACTIVATIONS = {
    **{name: name for name in ("relu", "silu", "gelu", "quick_gelu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}


@dataclasses.dataclass(frozen=True)
class StackTarget:
    checkpoint: Checkpoint
    layers: list[Layer]
    scope: str
    stack: Stack
    params: dict[str, Any]

    @property
    def name(self) -> str:
        return self.layers[0].name if self.scope == "block" else f"all {len(self.layers)} layers"

    def black_box(self, dtype: Any = "float64", digits: int | None = None) -> BlackBox:
        if digits is not None:
            raise ValueError("a whole block or model runs in floating point, and takes no digits")
        state = jax.tree.map(lambda array: array.astype(float_type(dtype), copy=False), self.params)
        width = self.layers[0].width
        box = from_jax(forward_of(self.stack), (state,), width, dtype, width)
        return dataclasses.replace(box, max_length=self.stack.positions or None)

    def truth(self, digits: None = None) -> Heads:
        """The heads of all the layers, in order. Recovery never sees them."""
        return heads_of(self.stack, self.params)


def stack_of(
    checkpoint: Checkpoint, layer: int | str | None, scope: str, readout: Any = None
) -> StackTarget:
    if not (readout is None or (isinstance(readout, str) and readout == "all")):
        raise ValueError(f"the scope {scope} needs all the outputs, so it takes no readout")
    found = catalogue(checkpoint)
    if scope == "model" and layer is not None:
        raise ValueError("the scope model is all the layers, so none can be chosen")
    layers = list(map(found.choose, range(len(found.layers)) if scope == "model" else [layer]))
    first, params = layers[0], dict[str, Any]()
    block, width, root = _block(first, scope), first.width, first.prefix[:-3]
    if len({(e.prefix[:-2], e.width, e.heads, e.head_size, e.window) for e in layers}) != 1:
        raise CheckpointError("the layers are not one stack of blocks of the same shape")

    def norm(own: Tree, name: str) -> dict[str, np.ndarray]:
        return read_norm(own, PreNorm(name, str(attention.norm), attention.epsilon), width).params

    for k, each in enumerate(layers):
        attention, own = target_of(checkpoint, each, None, 0, False, "normed").sublayer()
        _require_nothing_else(each, block)
        names = {"up": block.up, "down": block.down, "gate": block.gate}
        mlp = {part: _dense(each, name) for part, name in names.items() if name}
        for (holder, part), name in zip([(own, "out"), (mlp, "down")], block.gains, strict=False):
            gain = _array(each.beside((name,)), name)
            holder[part] = {kind: array * gain for kind, array in holder[part].items()}
        params |= {f"attention_{k}": own, f"norm_{k}": norm(each.beside((block.norm,)), block.norm)}
        params |= {f"{part}_{k}": arrays for part, arrays in mlp.items()}
    options: dict[str, Any] = {"gated": bool(block.gate)}
    if scope == "model" and (name := block.final_norm or ""):
        params["final_norm"] = norm(children(first.tree, (*root, name)), name)
        options["final_norm"] = attention.norm
    if scope == "model" and (name := block.positions or ""):
        params["positions"] = _array(children(first.tree, (*root, name)), name)
        options["positions"] = len(params["positions"])
    units, config = len(params["down_0"]["kernel"]), first.config
    options["parallel"] = config.switch(*block.parallel)
    stack = Stack(attention, len(layers), units, _activation(config, block), **options)
    _require_shapes(stack, params, width)
    return StackTarget(checkpoint, layers, scope, stack, params)


def _block(layer: Layer, scope: str) -> Block:
    if layer.family.post_norm:
        raise CheckpointError(
            "this is a post-norm model, whose layers never act side by side; extract them one at "
            "a time, with no --scope"
        )
    if (block := layer.family.block) is None:
        raise CheckpointError(f"these arrays do not say how their blocks are wired. {_ADVICE}")
    if scope == "model" and not block.final_norm:
        raise CheckpointError(f"this family is read one block at a time (--scope block). {_ADVICE}")
    return block


def _require_nothing_else(layer: Layer, block: Block) -> None:
    first = layer.assume.norm or (layer.family.norm and layer.family.norm.name)
    names = (first, layer.prefix[-1], block.norm, block.up, block.down, block.gate, *block.gains)
    known = [key_of(name) for name in names if name]
    for key in layer.beside(()):
        if not (any(key[: len(each)] == each for each in known) or layer.assume.ignores(*key)):
            name = "/".join(key)
            raise CheckpointError(f"its block also holds {name}, which is not read. {_ADVICE}")


def _activation(config: Config, block: Block) -> str:
    if (name := str(config.options.get(*block.activation))) not in _ACTIVATIONS:
        raise CheckpointError(f"the activation {name[:40]!r} is not known")
    return _ACTIVATIONS[name]


def _dense(layer: Layer, name: str) -> dict[str, np.ndarray]:
    """Its matrix lies the same way round as the attention's first."""
    own, first = layer.beside(key_of(name)), layer.storage.layout.arrays[0]
    matrix = own.get(first.kernel[-1:])
    plain = matrix and len(matrix.shape) == 2 and len(own) == 1 + (("bias",) in own)
    if not (matrix and plain and "float" in matrix.dtype):
        raise CheckpointError(f"expected a plain floating-point projection at {name}")
    kernel = finite(matrix.read() if first.axes[0] == "d" else matrix.read().T, name)
    bias = finite(own["bias",].read(), name) if ("bias",) in own else np.zeros(kernel.shape[1])
    return {"kernel": kernel, "bias": bias}


def _array(own: Tree, name: str) -> np.ndarray:
    """The only one of a module."""
    if len(own) != 1 or not all((leaf := next(iter(own.values()))).shape):
        raise CheckpointError(f"expected one array at {name}")
    return np.atleast_1d(finite(leaf.read(), name))


def _require_shapes(stack: Stack, params: dict[str, Any], width: int) -> None:
    X = jax.ShapeDtypeStruct((1, width), "float32")
    try:
        fits = jax.eval_shape(forward_of(stack), (params,), X).shape == (width,)
    except Exception:  # Flax has many ways to say so.
        fits = False
    if not fits:
        raise CheckpointError("the arrays of the blocks do not fit together")
