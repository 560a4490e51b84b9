"""Text from Pythia-14m, beside text from a replica that was made from its answers alone.

    python examples/pythia_replica.py out/pythia

It needs `transformers` and PyTorch (the `reference` extra), and downloads the model. The black box
takes embeddings and gives the last hidden state, so the two embedding tables are taken as known.
The folder keeps a journal: run it again to go on after an interruption, or to see the text again.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

import jax_extract as jx

NAME = "EleutherAI/pythia-14m"
LENGTH = 24
PROMPTS = ["The capital of France is", "In the beginning there was", "def main():"]


def continued(ids: list[int], next_token: Callable[[list[int]], int]) -> list[int]:
    while len(ids) < LENGTH:
        ids = [*ids, next_token(ids)]
    return ids


def main(folder: Path) -> None:
    oracle = jx.Oracle.from_checkpoint(f"hf:{NAME}", scope="model", max_length=LENGTH)
    if not (folder / "result").exists():
        jx.extract_replica(oracle, journal=folder / "journal", progress=True).save(
            folder / "result"
        )
    result = jx.load(folder / "result")
    print(result.message)

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    original = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float64)
    embeddings = original.get_input_embeddings().weight.detach().numpy()
    unembedding = original.get_output_embeddings().weight.detach().numpy()

    def by_original(ids: list[int]) -> int:
        return int(original(torch.tensor([ids])).logits[0, -1].argmax())

    def by_replica(ids: list[int]) -> int:
        return int(np.argmax(unembedding @ result.model(embeddings[None, ids])[0]))

    for prompt in PROMPTS:
        for name, next_token in [("Pythia ", by_original), ("Replica", by_replica)]:
            print(f"{name}: {tokenizer.decode(continued(tokenizer.encode(prompt), next_token))!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
