"""Run the benchmarks, and write JSON, Markdown tables and plots."""

import argparse
import importlib
import sys
import time
from pathlib import Path

from benchmarks.measure import machine, markdown
from jax_extract.disk import files

SECTIONS = (
    "headline",
    "profile",
    "paper",
    "exact",
    "isolation",
    "hard",
    "trust",
    "real",
    "unmixing",
    "shipped",
    "parts",
    "bfloat16",
    "by_value",
    "whole",
    "replica",
    "noise",
    "transformer",
    "baseline",
    "defended",
    "verdicts",
    "engine",
    "trials",
    "growth",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--full", action="store_true", help="the published sizes; downloads models")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTIONS,
        default=SECTIONS,
        metavar="SECTION",
        help=", ".join(SECTIONS),
    )
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    about = machine()
    for name in arguments.only:
        started = time.perf_counter()
        tables = importlib.import_module(f"benchmarks.{name}").run(arguments.full, arguments.out)
        record = {"machine": about, "full": arguments.full, "tables": tables}
        (arguments.out / f"{name}.json").write_text(files.to_json(record))
        text = "".join(f"## {title}\n\n{markdown(rows)}\n" for title, rows in tables.items())
        hardware = ", ".join(f"{key}: {value}" for key, value in about.items())
        (arguments.out / f"{name}.md").write_text(f"{text}{hardware}\n", encoding="utf-8")
        print(text, flush=True)
        print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
