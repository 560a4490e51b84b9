"""What the command line tells the owner of a defended layer: `extract`, `verify` and `sweep`."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from flax import serialization

from benchmarks.measure import FIRST_SEED, Row, Tables
from benchmarks.trained import trained_layer

DEFENCES = ("--round-decimals 1", "--noise 0.05", "--round-digits 2 --max-token-norm 6")


def command(*arguments: object) -> subprocess.CompletedProcess[str]:
    words = [sys.executable, "-m", "jax_extract", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


def verdicts(checkpoint: Path, defence: str, folder: Path) -> Row:
    target = (checkpoint, "--scope", "normed", *defence.split())
    extracted = command("extract", *target, "--out", folder / "result", "--json")
    record = json.loads(extracted.stdout)
    verified = command("verify", folder / "result", checkpoint)
    command("sweep", *target, "--out", folder / "sweep", "--seeds", 1)
    (trial,) = csv.DictReader((folder / "sweep" / "trials.csv").read_text().splitlines())
    return {
        "defence": f"`{defence}`",
        "error": record["error"],
        "queries": record["queries"] + record["check_queries"],
        "from the answers alone": record["source"].get("check_status", record["status"]),
        "`extract`": f"{record['status']}, exit {extracted.returncode}",
        "`verify`": f"exit {verified.returncode}",
        "`sweep`": trial["status"],
    }


def run(full: bool, out: Path) -> Tables:
    _, params = trained_layer(*((32, 4) if full else (16, 2)), FIRST_SEED, "layer")
    attention = {name: part for name, part in params.items() if name != "norm"}
    tree = {"params": {"LayerNorm_0": params["norm"], "attn": attention}}
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch) / "layer.msgpack"
        checkpoint.write_bytes(serialization.msgpack_serialize(tree))
        rows = [
            verdicts(checkpoint, defence, Path(scratch) / str(index))
            for index, defence in enumerate(DEFENCES if full else DEFENCES[:1])
        ]
    return {"Verdicts on a defended layer": rows}
