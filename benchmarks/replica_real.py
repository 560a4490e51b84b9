"""Trained black boxes for replicas. Inputs are the hidden states of real text.

The text is Python's own reference, which every installation holds. Only those hidden states need
`transformers`; the black boxes run in Flax or NumPy.
"""

import functools
import pydoc_data.topics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

import jax_extract as jx
from benchmarks.replica_boxes import ACTIVATIONS, Case
from benchmarks.shipped import GPT2, SMOL
from benchmarks.stacks import as_target
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.running.stacks import stack_of
from jax_extract_models import Stack, SubLayer

PYTHIA = "EleutherAI/pythia-14m"
LENGTH = 24
GIVEN = 400  # Sequences that a run gets as `inputs`.
UNSEEN = 200  # And those on which it is judged.


def text() -> str:
    return " ".join(" ".join(pydoc_data.topics.topics.values()).split())


@functools.cache
def hidden_states(name: str, layer: int) -> np.ndarray:
    """Returns what a layer of a pretrained model reads, for 600 passages."""
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(name)(text()[:100_000], verbose=False)
    ids = torch.tensor(ids.input_ids[: (GIVEN + UNSEEN) * LENGTH]).reshape(-1, LENGTH)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        parts = (model(part, output_hidden_states=True).hidden_states for part in ids.split(50))
        return np.concatenate([part[layer].double().numpy() for part in parts])


def on_text(oracle: jx.Oracle, X: np.ndarray, shape: list[tuple[int, int]], goal: float) -> Case:
    return Case(oracle, shape, goal, inputs=X[:GIVEN], tests=X[GIVEN:])


def block(name: str, layer: int, shape: tuple[int, int], dtype: str = "float64") -> Case:
    options = {"layer": layer, "scope": "block", "max_length": LENGTH}
    oracle = jx.Oracle.from_checkpoint(f"hf:{name}", dtype=dtype, **options)
    case = on_text(
        oracle, hidden_states(name, layer), [shape], 1e-4 if dtype == "float64" else 1e-2
    )
    return case._replace(clean=jx.Oracle.from_checkpoint(f"hf:{name}", **options))


def smol_mlp(layer: int) -> Case:
    """One gated MLP behind its norm, on what its block reads."""
    target = stack_of(open_checkpoint(f"hf:{SMOL}"), layer, "block")
    gate, up, down = (target.params[f"{part}_0"]["kernel"] for part in ("gate", "up", "down"))
    gain, epsilon = target.params["norm_0"]["scale"], target.stack.attention.epsilon

    def mlp(X: np.ndarray) -> np.ndarray:
        x = X[:, -1] / np.sqrt(np.mean(X[:, -1] ** 2, axis=1, keepdims=True) + epsilon) * gain
        return (ACTIVATIONS["silu"](x @ gate) * (x @ up)) @ down

    oracle = jx.Oracle.from_batched(mlp, width=len(up), outputs=len(up), max_length=LENGTH)
    return on_text(oracle, hidden_states(SMOL, layer), [(0, 1536)], 1e-4)


def pythia_layers(first: int, count: int, goal: float, dtype: str = "float64") -> Case:
    """Adjacent layers of Pythia-14m, before its final norm."""
    target = stack_of(open_checkpoint(f"hf:{PYTHIA}"), None, "model")
    parts = ("attention", "norm", "up", "down")
    params = {f"{p}_{k}": target.params[f"{p}_{first + k}"] for p in parts for k in range(count)}
    params["final_norm"] = target.params["final_norm"]
    stack = target.stack.copy(layers=count)
    oracle, clean = (
        as_target(stack, params, each, max_length=LENGTH)[0] for each in (dtype, "float64")
    )
    case = on_text(oracle, hidden_states(PYTHIA, first), [(4, 512)] * count, goal)
    return case._replace(clean=clean, more=same_top_token if count == 6 else case.more)


def same_top_token(replica: Any) -> dict[str, float]:
    """Compares the replica with `transformers`, through Pythia's own unembedding."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float64)
    unembedding = model.get_output_embeddings().weight.detach().numpy().T
    X = hidden_states(PYTHIA, 0)[GIVEN:]
    with torch.no_grad():
        wanted = model.base_model(inputs_embeds=torch.from_numpy(X)).last_hidden_state.numpy()
    found = np.stack([replica(X[:, : end + 1]) for end in range(LENGTH)], axis=1)
    tops = ([np.argmax(row @ unembedding, axis=1) for row in each] for each in (found, wanted))
    return {"same top token": float(np.mean(np.equal(*tops)))}


def trained_language_model(width: int = 48, steps: int = 1500) -> Case:
    """Three layers, trained to predict the next character, and read through their logits."""
    alphabet, ids = np.unique(list(text().lower()), return_inverse=True)
    layer = SubLayer(4, width // 4, norm="layer", epsilon=1e-5)
    stack = Stack(
        layer, 3, 4 * width, positions=LENGTH, final_norm="layer", vocabulary=len(alphabet)
    )
    rng = np.random.default_rng(0)
    params = stack.init(jax.random.key(0), np.ones((1, width), "float32"))["params"]
    state = params, np.float32(0.3 * rng.normal(size=(len(alphabet), width)))
    optimiser = optax.adamw(optax.cosine_decay_schedule(3e-3, steps))

    def passages(count: int, length: int) -> np.ndarray:
        return ids[rng.integers(len(ids) - length, size=(count, 1)) + np.arange(length)]

    def loss(state: Any, batch: Any) -> Any:
        logits = stack.apply({"params": state[0]}, state[1][batch[:, :-1]])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, -1]).mean()

    @jax.jit
    def step(state: Any, moments: Any, batch: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(state, batch)
        updates, moments = optimiser.update(gradient, moments, state)
        return optax.apply_updates(state, updates), moments, value

    moments, losses = optimiser.init(state), []
    for index in range(steps):
        state, moments, value = step(state, moments, passages(64, 1 + (4, 8, LENGTH)[index % 3]))
        losses.append(float(value))
    params, embeddings = jax.device_get(state)
    X = np.float64(embeddings[passages(GIVEN + UNSEEN, LENGTH)])
    case = on_text(as_target(stack, params, max_length=LENGTH)[0], X, [(4, 4 * width)] * 3, 1e-4)
    return case._replace(more=lambda _: {"training loss": float(np.mean(losses[-60:]))})


def _table(cases: dict[str, Callable[[], Case]]) -> Callable[[bool], Iterator[Any]]:
    return lambda full: iter(cases.items())


partial = functools.partial
TABLES = {
    "pythia-blocks": _table({f"block {k}": partial(block, PYTHIA, k, (4, 512)) for k in range(6)}),
    "smol": _table({"SmolLM2's MLP 15": partial(smol_mlp, 15)}),
    "gpt2": _table({"GPT-2's block 5": partial(block, GPT2, 5, (12, 3072))}),
    "trained": _table({"three layers, trained": trained_language_model}),
    "pairs": _table(
        {f"layers {k} and {k + 1}": partial(pythia_layers, k, 2, 1e-4) for k in (0, 2, 4)}
    ),
    "pythia": _table({"all of Pythia-14m": partial(pythia_layers, 0, 6, 1e-3)}),
    "float32": _table(
        {
            "Pythia's block 2": partial(block, PYTHIA, 2, (4, 512), "float32"),
            "Pythia's layers 0 and 1": partial(pythia_layers, 0, 2, 1e-2, "float32"),
        }
    ),
}
