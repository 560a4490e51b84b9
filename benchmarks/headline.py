"""The headline rows, each from a cold start. Run at two commits, they show what a change cost."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax_extract as jx
from benchmarks import by_value, exact, shipped, whole
from benchmarks.measure import Row, Tables, attempt, in_new_process, markdown, seeds, summarise
from benchmarks.targets import gaussian, oracle_of


def eight_heads() -> Row:
    models = {seed: gaussian(3, 8, seed) for seed in seeds(100)}
    runs = [attempt(oracle_of(m), m, jx.Isolation(), seed=seed) for seed, m in models.items()]
    return summarise(runs, within=1e-9)


ROWS: dict[str, Callable[[], Row]] = {
    "GPT-2's layer 5, float32": lambda: shipped.recover(shipped.GPT2, 5, "float32"),
    "SmolLM2's layer 15, float32": lambda: shipped.recover(shipped.SMOL, 15, "float32"),
    "GPT-2's layer 7, one number, float32": lambda: by_value.pretrained(shipped.GPT2, 7),
    "GPT-2's block 5, float64": lambda: whole.gpt2_block("float64"),
    "(3, 8) by isolation, 100 seeds": eight_heads,
    "(3, 8) at 180 digits, 10 seeds": lambda: exact.recover(3, 8, 10),
    "(16, 4) at 180 digits, 5 seeds": lambda: exact.recover(16, 4, 5),
}


def measure(name: str) -> Row:
    started, started_cpu = time.perf_counter(), time.process_time()
    found = ROWS[name]()
    return {
        "row": name,
        "outcome": found.get("status") or found["recovered"],
        "error": found.get("error") or found.get("worst error"),
        "queries": found.get("queries") or found["most queries"],
        "s": time.perf_counter() - started,
        "CPU s": time.process_time() - started_cpu,
    }


def run(full: bool, out: Path) -> Tables:
    return {"Headline rows": [in_new_process(measure, name)[0] for name in ROWS]} if full else {}


if __name__ == "__main__":  # One row, by its number.
    print(markdown([measure(list(ROWS)[int(sys.argv[1])])]))
