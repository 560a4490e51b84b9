"""A whole block or model of a checkpoint as a black box, and its heads as the truth."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_extract.checkpoints.catalogue import catalogue
from jax_extract.checkpoints.folding import heads_of
from jax_extract.checkpoints.hub_config import FAMILIES, Config
from jax_extract.checkpoints.hub_layout import Projection
from jax_extract.checkpoints.layer import Layer
from jax_extract.checkpoints.locate import Checkpoint
from jax_extract.checkpoints.norms import read_norm
from jax_extract.checkpoints.target import forward_of, target_of
from jax_extract.checkpoints.tree import CheckpointError, Key, children, finite
from jax_extract.engine.blackbox import BlackBox, float_type, from_jax
from jax_extract.model.heads import Heads
from jax_extract_models import Stack

WHOLE_SCOPES = ("block", "model")


class _Wiring(NamedTuple):
    """What a family has beside its attention. Names are below a block, or beside the blocks.

    Attributes:
        activation, parallel: The config's option, with its default.
    """

    norm: str
    mlp: dict[str, str]
    final_norm: str
    activation: tuple[str, str]
    parallel: tuple[str, bool] = ("", False)
    positions: str | None = None


_WIRINGS = {
    "gpt2": _Wiring(
        "ln_2",
        {"up": "c_fc", "down": "c_proj"},
        "ln_f",
        ("activation_function", "gelu_new"),
        positions="wpe",
    ),
    "llama": _Wiring(
        "post_attention_layernorm",
        {"up": "up_proj", "gate": "gate_proj", "down": "down_proj"},
        "norm",
        ("hidden_act", "silu"),
    ),
    "gpt_neox": _Wiring(
        "post_attention_layernorm",
        {"up": "dense_h_to_4h", "down": "dense_4h_to_h"},
        "final_layer_norm",
        ("hidden_act", "gelu"),
        ("use_parallel_residual", True),
    ),
}
_ACTIVATIONS = {
    **{name: name for name in ("relu", "silu", "gelu")},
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
    found, tree = catalogue(checkpoint), checkpoint.tree
    if scope == "model" and layer is not None:
        raise ValueError("the scope model is all the layers, so none can be chosen")
    layers = found.layers if scope == "model" else [found.choose(layer)]
    config, wiring = _wiring(checkpoint)
    if len({(each.prefix[:-2], each.width, each.heads, each.head_size) for each in layers}) != 1:
        raise CheckpointError("the layers are not one stack of blocks of the same shape")
    width, root, params = layers[0].width, layers[0].prefix[:-3], dict[str, Any]()

    def norm(prefix: Key) -> dict[str, np.ndarray]:
        return read_norm(tree, prefix, str(attention.norm), attention.epsilon, width).params

    for k, each in enumerate(layers):
        attention, own = target_of(checkpoint, each, None, 0, False, "normed").sublayer()
        params |= {f"attention_{k}": own, f"norm_{k}": norm((*each.prefix[:-1], wiring.norm))}
        for part, name in wiring.mlp.items():
            params[f"{part}_{k}"] = _dense(checkpoint, (*each.prefix[:-1], "mlp", name))
    options: dict[str, Any] = {"gated": "gate" in wiring.mlp}
    if scope == "model":
        params["final_norm"], options["final_norm"] = (
            norm((*root, wiring.final_norm)),
            attention.norm,
        )
    if scope == "model" and wiring.positions:
        params["positions"] = _embedding(checkpoint, (*root, wiring.positions))
        options["positions"] = len(params["positions"])
    units, parallel = len(params["down_0"]["kernel"]), config.switch(*wiring.parallel)
    stack = Stack(
        attention, len(layers), units, _activation(config, wiring), parallel=parallel, **options
    )
    _require_shapes(stack, params, width)
    return StackTarget(checkpoint, layers, scope, stack, params)


def _wiring(checkpoint: Checkpoint) -> tuple[Config, _Wiring]:
    advice = "Wrap the model with Oracle.from_flax or from_torch, and use extract_heads"
    if not checkpoint.config.is_file():
        raise CheckpointError(f"a tree of arrays does not say how its blocks are wired. {advice}")
    config = Config.read(checkpoint.config)
    if config.kind in FAMILIES and config.family.norm is None:
        raise CheckpointError(
            "this is a post-norm model, whose layers never act side by side; extract them one at "
            "a time, with no --scope"
        )
    if config.kind not in _WIRINGS:
        raise CheckpointError(f"whole blocks are read for {', '.join(_WIRINGS)} only. {advice}")
    return config, _WIRINGS[config.kind]


def _activation(config: Config, wiring: _Wiring) -> str:
    if (name := str(config.options.get(*wiring.activation))) not in _ACTIVATIONS:
        raise CheckpointError(f"the activation {name[:40]!r} is not known")
    return _ACTIVATIONS[name]


def _dense(checkpoint: Checkpoint, prefix: Key) -> dict[str, np.ndarray]:
    found, name = Projection.find(children(checkpoint.tree, prefix), prefix[-1:]), "/".join(prefix)
    if found is None or found.extras or "float" not in found.matrix.dtype:
        raise CheckpointError(f"expected a plain floating-point projection at {name}")
    return {"bias": np.zeros(found.shape[1])} | {
        part: finite(array, name) for part, array in found.read().items()
    }


def _embedding(checkpoint: Checkpoint, prefix: Key) -> np.ndarray:
    own, name = children(checkpoint.tree, prefix), "/".join(prefix)
    if (table := own.get(("weight",)) or own.get(("embedding",))) is None or not all(table.shape):
        raise CheckpointError(f"expected embeddings of the positions at {name}")
    return np.atleast_1d(finite(table.read(), name))


def _require_shapes(stack: Stack, params: dict[str, Any], width: int) -> None:
    X = jax.ShapeDtypeStruct((1, width), "float32")
    try:
        fits = jax.eval_shape(forward_of(stack), (params,), X).shape == (width,)
    except Exception:  # Flax has many ways to say so.
        fits = False
    if not fits:
        raise CheckpointError("the arrays of the blocks do not fit together")
