"""The parameters of one block of a checkpoint: its attention, its MLP and their norms."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, Key, Tree, finite, key_of
from jax_extract.checkpoints.layouts import harmless
from jax_extract.checkpoints.layouts.config_values import sections, shown
from jax_extract.checkpoints.layouts.families import Block, PreNorm
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.norms import read_norm
from jax_extract.checkpoints.layouts.strays import recoding_in
from jax_extract_models.stack import ACTIVATIONS

LIVE_ADVICE = "Wrap the model with Oracle.from_flax or from_torch, and use extract_heads"

_ACTIVATIONS = {
    **{name: name for name in ACTIVATIONS},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}
"""The names that configs use, each with the name that `Stack` has for it."""


def block_params(
    layer: Layer, block: Block, attention: dict[str, Any], norm: PreNorm
) -> dict[str, Any]:
    """Return the block's parameters by their names in `Stack`, given those of its attention."""
    projections = {"up": block.up, "down": block.down, "gate": block.gate}
    names = {part: _present(layer, name) for part, name in projections.items() if name}
    front = layer.assume.norm or norm.name
    known = [front, layer.prefix[-1], block.norm, *names.values(), *block.gains]
    require_nothing_else(layer, "block", layer.beside(()), map(key_of, known))

    params = {part: _dense(layer, block, name) for part, name in names.items()}
    if block.gate == block.up:
        fused = params["up"]
        halves = {kind: np.array_split(array, 2, axis=-1) for kind, array in fused.items()}
        params["gate"] = {kind: first for kind, (first, _) in halves.items()}
        params["up"] = {kind: second for kind, (_, second) in halves.items()}
    outputs = ((attention, "out"), (params, "down"))
    for (holder, part), name in zip(outputs, block.gains, strict=False):
        gain = only_array(layer.beside((name,)), name)
        if gain.shape != (layer.width,):
            raise CheckpointError(f"expected {layer.width} gains at {name}")
        holder[part] = {kind: array * gain for kind, array in holder[part].items()}
    second = read_norm(layer, layer.beside((block.norm,)), norm._replace(name=block.norm))
    return params | {"attention": attention, "norm": second.params}


def activation_of(layer: Layer, block: Block) -> str:
    """Return the MLP's activation. The config decides, then the user, and then the code base."""
    assumed = layer.assume.activation
    option, default = block.activation
    if layer.family.is_declared:
        stated = {option: layer.config.options[option]} if option in layer.config.options else {}
    else:
        every = sections(layer.config.options)
        stated = {n: each[n] for each in every for n in harmless.ACTIVATIONS if n in each}
    found = {_activation(name, value, block) for name, value in stated.items()}
    if not found and default and (layer.family.is_declared or not assumed):
        found = {_ACTIVATIONS[default]}
    if assumed:
        found.add(_activation("the assumed activation", assumed, block))
    if len(found) > 1:
        raise CheckpointError(
            f"its activation is given as both {' and '.join(sorted(found))}; leave out what is "
            "wrong, or name it in --assume ignore="
        )
    if not found:
        raise CheckpointError(
            "models with these names differ in their activation, which is not recorded; give "
            "--assume activation=gelu for the exact GELU, or activation=gelu_tanh for its tanh form"
        )
    return found.pop()


def require_nothing_else(layer: Layer, scope: str, arrays: Tree, known: Iterable[Key]) -> None:
    """Refuse the first array that lies in none of the `known` modules, unless it is ignored."""
    modules = set(known)
    others = [
        key
        for key in arrays
        if modules.isdisjoint(key[:end] for end in range(len(key) + 1))
        and not layer.assume.ignores(*key)
    ]
    if others:
        key = min(others)
        word = next(part for end, part in enumerate(key, 1) if not _leads_to(key[:end], modules))
        raise CheckpointError(
            f"its {scope} also holds {'/'.join(key)}, which is not read; if that has no effect, "
            f"give --assume ignore={word}. Otherwise: {LIVE_ADVICE}"
        )


def only_array(own: Tree, name: str) -> np.ndarray:
    """Return the array of a module that has just one."""
    if len(own) != 1 or not all((leaf := next(iter(own.values()))).shape):
        raise CheckpointError(recoding_in(own) or f"expected one array at {name}")
    return np.atleast_1d(finite(leaf.read(), name))


def _leads_to(start: Key, modules: set[Key]) -> bool:
    """Return whether a known module lies under `start`, which must then not be ignored whole."""
    return any(module[: len(start)] == start for module in modules)


def _activation(option: str, value: Any, block: Block) -> str:
    name = block.renamed.get(str(value), str(value))
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"the activation {shown(value)} is not known ({option}). {LIVE_ADVICE}"
        )
    return _ACTIVATIONS[name]


def _present(layer: Layer, names: str) -> str:
    """Return whichever of a module's names the block has."""
    choices = names.split("|")
    return next((name for name in choices if layer.beside(key_of(name))), choices[0])


def _dense(layer: Layer, block: Block, name: str) -> dict[str, np.ndarray]:
    """Read a projection, whose matrix lies the same way round as the attention's first."""
    own = layer.beside(key_of(name))
    first = layer.storage.layout.arrays[0]
    matrix = own.get(first.kernel[-1:])
    if recoding := recoding_in((name, *key) for key in own if not layer.assume.ignores(*key)):
        raise CheckpointError(recoding)
    if not (matrix and len(matrix.shape) == 2):
        raise CheckpointError(f"expected a plain floating-point projection at {name}")
    if "float" not in matrix.dtype or "float8" in matrix.dtype:
        raise CheckpointError(f"the weights of {name} are {matrix.dtype}; dequantise them first")
    within = {(name, *key): leaf for key, leaf in own.items()}
    require_nothing_else(layer, "MLP", within, [(name, first.kernel[-1]), (name, "bias")])
    kernel = finite(matrix.read() if first.axes[0] == "d" else matrix.read().T, name)
    bias_key = (*layer.prefix[:-1], *key_of(name), "bias")
    if ("bias",) in own and layer.applies_bias(bias_key, "out", block.biases):
        return {"kernel": kernel, "bias": np.atleast_1d(finite(own["bias",].read(), name))}
    return {"kernel": kernel, "bias": np.zeros(kernel.shape[1])}
