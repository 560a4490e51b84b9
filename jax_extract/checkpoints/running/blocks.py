"""The parameters of one block of a checkpoint: its attention, its MLP and their norms.

The allow-list holds here too: every array in the block is read, or stops the reading.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, Key, Tree, finite, key_of, prefixes
from jax_extract.checkpoints.layouts.config_file import shown
from jax_extract.checkpoints.layouts.families import MLP, PreNorm
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.leftovers import RECODINGS, known_cause
from jax_extract.checkpoints.layouts.norms import norm_params
from jax_extract.checkpoints.layouts.storage import Weights, is_quantised
from jax_extract_models.stack import ACTIVATIONS

LIVE_ADVICE = "Wrap the model with Oracle.from_flax or from_torch, and use extract_heads"

# Other names that configs have for the activations of `Stack`.
_TANH_FORMS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_SYNONYMS = {"swish": "silu"} | dict.fromkeys(_TANH_FORMS, "gelu_tanh")


def block_params(layer: Layer, mlp: MLP, attention: Weights, norm: PreNorm) -> dict[str, Any]:
    """Returns the block's parameters by their names in `Stack`, given those of its attention."""
    spellings = {"up": mlp.up, "down": mlp.down, "gate": mlp.gate}
    names = {part: _present(layer, each.split("|")) for part, each in spellings.items() if each}
    gains = layer.family.gains.split()
    known = [norm.name, layer.prefix[-1], mlp.norm, *names.values(), *gains]
    require_nothing_else(layer, "block", layer.beside(), set(map(key_of, known)))

    params = {part: _dense(layer, name) for part, name in names.items()}
    if mlp.gate == mlp.up:
        for kind, fused in params["up"].items():
            params["gate"][kind], params["up"][kind] = np.array_split(fused, 2, axis=-1)
    for name, projection in zip(gains, (attention["out"], params["down"]), strict=False):
        gain = only_array(layer.beside(name), name)
        if gain.shape != (layer.width,):
            raise CheckpointError(f"expected {layer.width} gains at {name}")
        projection |= {kind: array * gain for kind, array in projection.items()}
    second_norm = norm_params(layer, layer.beside(mlp.norm), norm._replace(name=mlp.norm))
    return params | {"attention": attention, "norm": second_norm}


def activation_of(layer: Layer) -> str:
    """Returns the MLP's activation, on which the config and the user must agree.

    A declared model's default counts as its config. A code base's gives way to the user.
    """
    family = layer.family
    assumed = layer.assume.activation
    stated = [(name, part.options[name]) for name, part in family.stated(family.activation_options)]
    if not stated and family.activation and (family.is_declared or not assumed):
        stated.append(("the default", family.activation))
    if assumed:
        stated.append(("the assumed activation", assumed))
    found = set()
    for origin, value in stated:
        name = (_SYNONYMS | {"gelu": family.gelu_means}).get(str(value), str(value))
        if name not in ACTIVATIONS:
            unknown = f"the activation {shown(value)} is not known ({origin})"
            raise CheckpointError(f"{unknown}. {LIVE_ADVICE}")
        found.add(name)
    if len(found) > 1:
        both = f"its activation is given as both {' and '.join(sorted(found))}"
        raise CheckpointError(f"{both}; leave out what is wrong, or name it in --assume ignore=")
    if not found:
        raise CheckpointError(
            "models with these names differ in their activation, which is not recorded; give "
            "--assume activation=gelu for the exact GELU, or activation=gelu_tanh for its tanh form"
        )
    return found.pop()


def require_nothing_else(layer: Layer, scope: str, keys: Iterable[Key], known: set[Key]) -> None:
    """Refuses the first key that lies in none of the `known` modules, unless it is ignored."""
    for key in sorted(keys):
        if known.isdisjoint(prefixes(key)) and not layer.assume.ignores(*key):
            # To ignore a module with a known one inside it would be to ignore too much.
            parents = {parent for module in known for parent in prefixes(module)}
            word = next((each[-1] for each in prefixes(key) if each not in parents), key[-1])
            raise CheckpointError(
                f"its {scope} also holds {'/'.join(key)}, which is not read; if that has no "
                f"effect, give --assume ignore={word}. Otherwise: {LIVE_ADVICE}"
            )


def only_array(own: Tree, name: str) -> np.ndarray:
    """Returns the array of a module that has just one."""
    leaves = list(own.values())
    if len(leaves) != 1 or 0 in leaves[0].shape:
        raise CheckpointError(known_cause(own, RECODINGS) or f"expected one array at {name}")
    return np.atleast_1d(finite(leaves[0].read(), name))


def _present(layer: Layer, names: list[str]) -> str:
    """Returns whichever of a module's names the block has."""
    return next(filter(layer.beside, names), names[0])


def _dense(layer: Layer, name: str) -> dict[str, np.ndarray]:
    """Reads a projection of the MLP, whose matrix lies the same way round as the query's."""
    own = layer.beside(name)
    query = layer.storage.layout.projections[0]
    keys = [(name, *key) for key in own if not layer.assume.ignores(*key)]
    if recoding := known_cause(keys, RECODINGS):
        raise CheckpointError(recoding)
    matrix = own.get(query.kernel[-1:])
    if not (matrix and len(matrix.shape) == 2):
        raise CheckpointError(f"expected a plain floating-point projection at {name}")
    if is_quantised(matrix.dtype):
        raise CheckpointError(f"the weights of {name} are {matrix.dtype}; dequantise them first")
    require_nothing_else(layer, "MLP", keys, {(name, query.kernel[-1]), (name, "bias")})
    kernel = finite(matrix.read() if query.axes[0] == "d" else matrix.read().T, name)
    bias_key = (*layer.prefix[:-1], *key_of(name), "bias")
    if ("bias",) in own and layer.applies_bias(bias_key, "out", layer.family.mlp_biases):
        return {"kernel": kernel, "bias": np.atleast_1d(finite(own["bias",].read(), name))}
    return {"kernel": kernel, "bias": np.zeros(kernel.shape[1])}
