"""The heads of whole blocks and models, and the defences that stop `extract_heads`.

The full mode downloads models, and needs the `reference` extra.
"""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Outcome, Row, Tables, seeds, summarise
from benchmarks.resuming import kept
from benchmarks.stacks import as_target, random_stack
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.running.folding import heads_of
from jax_extract.checkpoints.running.stacks import stack_of
from jax_extract_models import Stack, SubLayer

GPT2, WHISPER, PYTHIA = "openai-community/gpt2", "openai/whisper-tiny", "EleutherAI/pythia-14m"
KINDS = list(itertools.product((1, 2, 3, 4), ("rms", "layer"), (False, True), (False, True)))
"""Layers, norm, rotary and a final norm."""


def timed(oracle: jx.Oracle) -> tuple[jx.Oracle, list[float]]:
    """The same black box, and the seconds of each of its calls."""
    seconds: list[float] = []

    def answer(X: np.ndarray) -> np.ndarray:
        started = time.perf_counter()
        found = oracle(X)
        seconds.append(time.perf_counter() - started)
        return found

    declared = {name: getattr(oracle, name) for name in ("width", "outputs", "dtype", "max_length")}
    return jx.Oracle.from_batched(answer, **declared), seconds


def recover(name: str, oracle: jx.Oracle, truth: jx.Attention) -> Row:
    oracle, seconds = timed(oracle)
    result = jx.extract_heads(oracle, seed=FIRST_SEED, throw=False)
    length = result.checked_length or 1
    return {
        "black box": name,
        "precision": oracle.dtype,
        "up to tokens": length,
        "status": str(result.status),
        "heads": f"{result.model.heads if result.model else 0}/{truth.heads}",
        "error": result.model and jx.compare(result.model, truth, length=length),
        "estimate": result.error_estimate,
        "queries": result.queries + result.check_queries,
        "token size": result.diagnostics.get("token_size"),
        "black box, s": sum(seconds),
        "the rest, s": result.seconds - sum(seconds),
    }


def attempt(oracle: jx.Oracle, truth: jx.Attention, seed: int) -> Outcome:
    result = jx.extract_heads(oracle, seed=seed, throw=False)
    error = jx.compare(result.model, truth, length=result.checked_length) if result.ok else np.inf
    return Outcome.of(result, error)


def random_stacks(chosen: range) -> Row:
    """Four heads a layer at width 96, on up to 16 tokens. Seeds take turns at the kinds."""

    def outcome(seed: int) -> Outcome:
        layers, norm, rotary, final = KINDS[seed * 13 % len(KINDS)]
        stack = random_stack(96, 4, layers, seed, norm, rotary, final_norm=norm if final else None)
        return attempt(*as_target(*stack, max_length=16), seed)

    return summarise(map(outcome, chosen), within=1e-4)


def encoder_layer(width: int, heads: int, **options: Any) -> Any:
    """With every array moved off its initial value, so that no bias is zero."""
    import torch

    torch.manual_seed(FIRST_SEED)
    layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, norm_first=True, **options)
    for array in layer.parameters():
        array.data += torch.randn(array.shape) * (0.1 if array.ndim == 1 else width**-0.5)
    return layer


def torch_heads(layers: list[tuple[Any, Any]], final_norm: str | None = None) -> jx.Attention:
    """From each layer's LayerNorm, and its stock attention or Whisper's."""

    def arrays(norm: Any, attention: Any) -> dict[str, Any]:
        own = {name: a.detach().double().numpy() for name, a in attention.named_parameters()}
        width, shape = len(norm.weight), (attention.num_heads, attention.head_dim)
        if "in_proj_weight" in own:
            for part in ("weight", "bias"):
                thirds = zip("qkv", np.split(own[f"in_proj_{part}"], 3), strict=True)
                own |= {f"{letter}_proj.{part}": third for letter, third in thirds}
        params = {
            name: {
                "kernel": own[f"{name[0]}_proj.weight"].T.reshape(width, *shape),
                "bias": own.get(f"{name[0]}_proj.bias", np.zeros(width)).reshape(shape),
            }
            for name in ("query", "key", "value")
        }
        gain, shift = (each.detach().double().numpy() for each in (norm.weight, norm.bias))
        out = {"kernel": own["out_proj.weight"].T.reshape(*shape, width)}
        return params | {"out": out, "norm": {"scale": gain, "bias": shift}}

    first = layers[0][1]
    attention = SubLayer(first.num_heads, first.head_dim, norm="layer")
    params = {f"attention_{k}": arrays(*each) for k, each in enumerate(layers)}
    return heads_of(Stack(attention, len(layers), 1, final_norm=final_norm), params)


def stock_layer(dtype: str) -> Row:
    layer = encoder_layer(256, 8)
    truth = torch_heads([(layer.norm1, layer.self_attn)])
    oracle = jx.Oracle.from_torch(layer, width=256, dtype=dtype)
    return recover("nn.TransformerEncoderLayer(256, 8)", oracle, truth)


def gpt2_block(dtype: str) -> Row:
    target = stack_of(open_checkpoint(f"hf:{GPT2}", None), 5, "block")
    return recover("GPT-2's block 5", jx.Oracle.of(target.black_box(dtype)), target.truth())


def whisper() -> Row:
    import torch
    import transformers

    class Layers(torch.nn.Module):
        def __init__(self, encoder: Any) -> None:
            super().__init__()
            self.layers, self.norm = encoder.layers, encoder.layer_norm

        def forward(self, X: torch.Tensor) -> torch.Tensor:
            for layer in self.layers:
                X = found[0] if isinstance(found := layer(X, None), tuple) else found
            return self.norm(X)

    encoder = transformers.AutoModel.from_pretrained(WHISPER).encoder
    truth = torch_heads([(k.self_attn_layer_norm, k.self_attn) for k in encoder.layers], "layer")
    return recover(
        "whisper-tiny's encoder", jx.Oracle.from_torch(Layers(encoder), width=384), truth
    )


def pretrained(name: str, dtype: str = "float64", max_length: int | None = None) -> Row:
    """Run by `transformers` itself."""
    import transformers

    model = transformers.AutoModel.from_pretrained(name)
    oracle = jx.Oracle.from_torch(model, dtype=dtype, max_length=max_length)
    truth = stack_of(open_checkpoint(f"hf:{name}", None), None, "model").truth()
    return recover(name.split("/")[1], oracle, truth)


def through_logits() -> Row:
    stack = random_stack(64, 4, 3, FIRST_SEED, positions=16, final_norm="layer", vocabulary=1000)
    return recover(
        "random, 3 layers of width 64, by 1,000 logits", *as_target(*stack, max_length=16)
    )


def defences(chosen: range) -> list[Row]:
    """On two layers of four heads at width 48, with a final norm."""
    ways: dict[str, tuple[str, float | None, Callable[[jx.Oracle], jx.Oracle]]] = {
        "none": ("float64", None, lambda box: box),
        **{f"tokens ≤ {n:g} × natural": ("float64", n, lambda box: box) for n in (1e5, 1e3, 10)},
        **{
            f"{n} digits": ("float64", None, lambda box, n=n: box.rounded(digits=n))
            for n in (10, 7, 4)
        },
        **{dtype: (dtype, None, lambda box: box) for dtype in ("float32", "bfloat16")},
    }
    rows = []
    for name, (dtype, cap, change) in ways.items():
        limits = {"max_length": 3, "max_token_norm": cap and cap * 48**0.5}
        stacks = ((seed, random_stack(48, 4, 2, seed, final_norm="layer")) for seed in chosen)
        targets = ((seed, *as_target(*stack, dtype, **limits)) for seed, stack in stacks)
        runs = [attempt(change(oracle), truth, seed) for seed, oracle, truth in targets]
        failures = ", ".join(sorted({run.status for run in runs if not run.ok})) or None
        rows.append({"defence": name} | summarise(runs) | {"failures": failures})
    return rows


REAL: list[tuple[Any, ...]] = [
    *itertools.product((stock_layer, gpt2_block), ("float64", "float32")),
    (whisper,),
    (pretrained, PYTHIA, "float64", 17),
    (pretrained, PYTHIA),
    (pretrained, "distilbert/distilgpt2"),
]
"""Each row's function and arguments."""


def run(full: bool, out: Path) -> Tables:
    rows = [through_logits()]
    if full:
        rows += [kept(out, *job) for job in REAL]
    return {
        "Random stacks": [random_stacks(seeds(50 if full else 2))],
        "Blocks and models": rows,
        "Defences": defences(seeds(3 if full else 1)),
    }
