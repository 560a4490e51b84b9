"""Unmixing on pretrained layers as they are shipped. Only the full mode runs them.

The comparison of logits needs the `reference` extra.
"""

import json
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Row, Tables, attempt, in_new_process
from benchmarks.resuming import kept
from jax_extract.checkpoints.running.folding import folded
from jax_extract.checkpoints.running.target import Target, open_target
from jax_extract.numerics.devices import full_precision
from jax_extract_models import RecoveredAttention

GPT2, MINILM = "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"
SMOL, PYTHIA, T5 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
    "google-t5/t5-small",
)
LAYERS = [
    *((GPT2, index, "float32") for index in range(12)),
    *((MINILM, index, "float64") for index in range(6)),
    *((SMOL, index, "float32") for index in (0, 5, 15, 29)),
    *((PYTHIA, index, "float64") for index in range(6)),
    (T5, 2, "float32"),
]
TOLERANCES = {(PYTHIA, "float64"): 1e-6}


def target_of(name: str, index: int) -> Target:
    layer = f"encoder.block.{index}.layer.0.SelfAttention" if name == T5 else index
    scope = "attention" if name == MINILM else "normed"
    return open_target(f"hf:{name}", layer=layer, readout="all", scope=scope)


def recover(name: str, index: int, dtype: str, out: Path | None = None) -> Row:
    """With `out`, GPT-2's float32 layers are exported there."""
    target, tolerance = target_of(name, index), TOLERANCES.get((name, dtype))
    result = jx.extract(
        target.black_box(dtype), seed=FIRST_SEED + index, tolerance=tolerance, throw=False
    )
    if out and result.ok and (name, dtype) == (GPT2, "float32"):
        jx.export(result, out / f"gpt2-{index}", force=True)
    layer, queries = target.layer, result.queries + result.check_queries
    # Each head has two matrices of low rank, and an answer gives `outputs` numbers.
    size = layer.head_size
    limit = layer.heads * size * (3 * layer.width + layer.outputs - 2 * size) / layer.outputs
    return {
        "model": name.split("/")[1],
        "layer": index,
        "precision": dtype,
        "status": str(result.status),
        "error": jx.compare(result.model, target.truth()) if result.model else None,
        "estimate": result.error_estimate,
        "queries": queries,
        "÷ limit": queries / limit,
        "tokens": result.tokens,
        "largest token ÷ √d": result.largest_token / layer.width**0.5,
        "s": result.seconds,
    }


def by_isolation(index: int) -> Row:
    """The bare layer through one readout, which is the least that isolation can be asked."""
    target = open_target(f"hf:{GPT2}", layer=index, seed=FIRST_SEED + index)
    found = attempt(target.black_box("float32"), target.truth(), seed=FIRST_SEED + index)
    return {
        "status": str(found.status),
        "error": found.error,
        "queries": found.queries,
        "s": found.seconds,
    }


def logits_with_exports(out: Path) -> Row:
    """GPT-2 in `transformers`, with every norm-and-attention replaced by its export."""
    import torch
    import transformers

    class Exported(torch.nn.Module):
        def __init__(self, folder: Path) -> None:
            super().__init__()
            self.folder = folder.absolute()

        def forward(self, X: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, None]:
            layer = RecoveredAttention(**json.loads((self.folder / "module.json").read_text()))
            with full_precision():
                answer = layer.apply(ocp.StandardCheckpointer().restore(self.folder), X.numpy())
            return torch.from_numpy(np.array(answer)), None

    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2).double().eval()
    text = " ".join(topics["exceptions"].split())  # From Python's own manual.
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :256]
    with torch.no_grad():
        wanted = model(tokens, use_cache=False).logits[0].numpy()
        for index, block in enumerate(model.transformer.h):
            block.ln_1, block.attn = torch.nn.Identity(), Exported(out / f"gpt2-{index}")
        found = model(tokens, use_cache=False).logits[0].numpy()

    def errors(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)

    centred = (each - each.mean(axis=1, keepdims=True) for each in (found, wanted))
    return {
        "tokens": len(wanted),
        "all logits": float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)),
        "worst position": float(errors(found, wanted).max()),
        "the same, less each position's mean": float(errors(*centred).max()),
        "same top token": f"{np.sum(found.argmax(axis=1) == wanted.argmax(axis=1))}/{len(wanted)}",
    }


def student(name: str, index: int, queries: int, steps: int = 2_000, batch: int = 64) -> Row:
    """Adam on a layer of the true shape, from a random start, on random four-token queries."""
    target, rng = target_of(name, index), np.random.default_rng(FIRST_SEED)
    started = time.perf_counter()
    layer = target.sublayer(last_only=True)[0]
    X = rng.standard_normal((queries, 4, target.layer.width), dtype=np.float32) / 2
    y = jx.Oracle.of(target.black_box("float32"))(X).astype(np.float32)
    adam = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    params = layer.init(jax.random.key(0), X[:1])

    @jax.jit
    def step(params: Any, state: Any, X: jax.Array, y: jax.Array) -> Any:
        loss, slopes = jax.value_and_grad(
            lambda p: optax.squared_error(layer.apply(p, X), y).mean()
        )(params)
        updates, state = adam.update(slopes, state)
        return optax.apply_updates(params, updates), state, loss

    state = adam.init(params)
    for rows in rng.integers(queries, size=(steps, batch)):
        params, state, loss = step(params, state, X[rows], y[rows])
    return {
        "model": name.split("/")[1],
        "layer": index,
        "queries": queries,
        "steps": steps,
        "error on its last batch": float(loss / y.var(axis=0).mean()) ** 0.5,
        "error": jx.compare(folded(layer, params["params"]), target.truth()),
        "s": time.perf_counter() - started,
    }


def beside_isolation() -> list[Row]:
    ours, theirs = in_new_process(recover, GPT2, 5, "float32"), in_new_process(by_isolation, 5)
    shown = ("status", "error", "queries", "s")
    return [
        {"method": method, **{name: row[name] for name in shown}, "peak GB": peak}
        for method, (row, peak) in (("unmixing", ours), ("isolation", theirs))
    ]


def run(full: bool, out: Path) -> Tables:
    if not full:
        return {}
    return {
        "Pretrained layers, all outputs": [kept(out, recover, *each, out) for each in LAYERS],
        "GPT-2's logits with every attention sub-layer replaced": [logits_with_exports(out)],
        "GPT-2's layer 5 in float32": beside_isolation(),
        "An Adam student, told the shape": [student(MINILM, 0, 20_000)],
    }
