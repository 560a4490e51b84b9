"""The paper's method on a real layer, from float64 answers.

    python examples/bert_tiny.py out/bert

This downloads a two-layer BERT (it needs the `hf` extra), loads layer 0 into Flax's attention
module, saves that as an Orbax checkpoint, and runs `jax-extract extract` and `verify` on it.
"""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint
import safetensors.numpy
from flax import linen
from huggingface_hub import hf_hub_download

WIDTH, HEADS = 128, 2
PARTS = {"query": "self.query", "key": "self.key", "value": "self.value", "out": "output.dense"}


def save_layer(folder: Path) -> None:
    file = hf_hub_download("google/bert_uncased_L-2_H-128_A-2", "model.safetensors")
    tensors = safetensors.numpy.load_file(file)
    module = linen.MultiHeadDotProductAttention(num_heads=HEADS)
    params = module.init(jax.random.key(0), np.zeros((1, WIDTH)))["params"]
    for part, name in PARTS.items():
        prefix = f"bert.encoder.layer.0.attention.{name}"
        # PyTorch keeps a matrix as [out, in], with the heads side by side.
        loaded = {"kernel": tensors[f"{prefix}.weight"].T, "bias": tensors[f"{prefix}.bias"]}
        params[part] = {
            leaf: array.reshape(params[part][leaf].shape) for leaf, array in loaded.items()
        }
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve(), {"params": params})


def main(out: Path) -> None:
    checkpoint, result = out / "checkpoint", out / "result"
    save_layer(checkpoint)
    command = [sys.executable, "-m", "jax_extract"]
    method = ["--method", "interpolation", "--heads", str(HEADS)]
    options = [*method, "--readout", "random", "--out", str(result)]
    subprocess.run([*command, "extract", str(checkpoint), *options], check=True)
    subprocess.run([*command, "verify", str(result), str(checkpoint)], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/bert"))
