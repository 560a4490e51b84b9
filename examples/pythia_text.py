"""Text from Pythia-14m and from its replica, side by side.

    jax-extract extract hf:EleutherAI/pythia-14m --scope model --replica --max-length 24 --out out/R
    python examples/pythia_text.py out/R

The replica takes embeddings and gives the last hidden state, as the black box did. So it borrows
Pythia's embedding and unembedding, and nothing else. This needs `transformers` and PyTorch.
"""

import sys
from collections.abc import Callable

import numpy as np
import torch
import transformers

import jax_extract as jx

NAME = "EleutherAI/pythia-14m"
PROMPTS = ("The capital of France is", "Once upon a time, there", "In this paper we show that")


def continued(ids: list[int], logits_of: Callable[[list[int]], np.ndarray], end: int) -> list[int]:
    """Adds the likeliest token until there are `end` of them."""
    while len(ids) < end:
        ids = [*ids, int(logits_of(ids).argmax())]
    return ids


@torch.no_grad()
def main(folder: str) -> None:
    result = jx.load(folder)
    if not (result.ok and isinstance(result.model, jx.Stack)):
        sys.exit(f"{folder} holds no confirmed replica: {result.message}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    pythia = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float64)
    embedding = pythia.get_input_embeddings().weight.numpy()
    unembedding = pythia.get_output_embeddings().weight.numpy()

    writers = {
        "Pythia": lambda ids: pythia(torch.tensor([ids])).logits[0, -1].numpy(),
        "Replica": lambda ids: unembedding @ result.model(embedding[ids][None])[0],
    }
    for prompt in PROMPTS:
        for name, logits_of in writers.items():
            ids = continued(tokenizer(prompt).input_ids, logits_of, result.checked_length)
            print(f"{name:8}{tokenizer.decode(ids)!r}")
        print()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "out/R")
