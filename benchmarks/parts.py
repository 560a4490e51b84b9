"""Layers with normalised queries and keys, a cap, sinks, or a norm after them.

The full mode also runs small models in `transformers`, which needs the `reference` extra.
"""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Outcome, Row, Tables, attempt, seeds, summarise
from benchmarks.shipped import MINILM
from benchmarks.sublayers import PARTS, as_target, random_layer
from jax_extract.checkpoints.running.target import open_target

WITHIN = {"float64": 1e-7, "float32": 2e-3}
WIDE = "norms within heads, in a sandwich"

FAMILIES = {
    "qwen3": "post_attention_layernorm",
    "gemma2": "pre_feedforward_layernorm",
    "gemma3_text": "pre_feedforward_layernorm",
    "olmo2": "mlp",
    "gpt_oss": "post_attention_layernorm",
}
"""Each model type, with the module of a block that the sub-layer's answer goes to."""


def outcomes(part: str, dtype: str, chosen: Iterable[int], width: int = 32) -> list[Outcome]:
    """Rotary layers in which two heads share each key and value."""
    heads = 4 if width == 32 else 10
    options = {"positions": "rotary", "key_heads": heads // 2, **PARTS[part]}
    layers = ((seed, random_layer(width, heads, seed, **options)) for seed in chosen)
    return [attempt(*as_target(*layer, dtype), seed=seed) for seed, layer in layers]


def small_model(kind: str, folder: Path, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Saves a random model of one layer, and returns its sub-layer as `transformers` runs it."""
    import torch
    import transformers

    shape: dict[str, Any] = {"hidden_size": 48, "num_attention_heads": 4, "head_dim": 12}
    shape |= {"num_key_value_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    shape |= {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    shape |= {"query_pre_attn_scalar": 12} if "gemma" in kind else {}
    shape |= {"num_local_experts": 1, "num_experts_per_tok": 1} if kind == "gpt_oss" else {}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **shape)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():  # As fresh, its scores would be a thousandth of a trained model's.
        for array in model.parameters():
            array += torch.randn(array.shape) * (48**-0.5 if array.ndim > 1 else 0.3)
    model.save_pretrained(folder)
    caught: list[Any] = []
    following = model.layers[0].get_submodule(FAMILIES[kind])
    following.register_forward_pre_hook(lambda module, inputs: caught.append(inputs[0]))

    def answer(X: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            model(inputs_embeds=torch.tensor(X, dtype=torch.float32), use_cache=False)
        return caught.pop()[:, -1].numpy()

    return answer


def _row(found: Outcome) -> Row:
    figures = {"error": found.error, "estimate": found.estimate, "queries": found.queries}
    return {"status": str(found.status), **figures, "s": found.seconds}


def family_rows(kind: str, seed: int = FIRST_SEED) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        library = small_model(kind, Path(folder), seed)
        target = open_target(folder, layer=0, scope="sublayer")
        oracles = {
            "the checkpoint": jx.Oracle.of(target.black_box("float32")),
            "transformers": jx.Oracle.from_batched(library, width=48, outputs=48, dtype="float32"),
        }
        return [
            {"model type": kind, "run from": name}
            | _row(attempt(oracle, target.truth(), seed=seed))
            for name, oracle in oracles.items()
        ]


def pretrained(name: str, index: int) -> Row:
    target = open_target(f"hf:{name}", layer=index, scope="sublayer")
    found = attempt(
        jx.Oracle.of(target.black_box("float32")), target.truth(), seed=FIRST_SEED + index
    )
    return {"model": name.split("/")[1], "layer": index} | _row(found)


def run(full: bool, out: Path) -> Tables:
    cells = [(part, 32) for part in PARTS] + [(WIDE, 160)] * full
    tables = {
        "Random rotary layers with grouped queries": [
            {"part": part, "width": width, "precision": dtype}
            | summarise(outcomes(part, dtype, seeds(20 if full else 1), width), WITHIN[dtype])
            for part, width in cells
            for dtype in WITHIN
        ]
    }
    if full:
        tables["Small random models, float32"] = [r for k in FAMILIES for r in family_rows(k)]
        tables["Pretrained, float32"] = [pretrained(MINILM, index) for index in range(6)]
    return tables
