"""Approximate answers: interpolation's error bound, and where isolation stops."""

import dataclasses
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Row, Tables, attempt, seeds, summarise
from benchmarks.targets import gaussian, oracle_of
from jax_extract_models.twins import PaperTwin

CAP = 4.0
"""The norm of a token with N(0, 1) entries at width 16."""


def interpolate(seed: int, size: float, direct: bool) -> tuple[float, dict[str, float]]:
    truth = gaussian(3, 3, seed)
    oracle = jx.Oracle.from_mpmath(PaperTwin(truth.W, truth.v), width=3, digits=70)
    method = jx.Interpolation(heads=3, direct_baselines=direct, scale=0.75)
    result = jx.extract(
        oracle.with_noise(size, kind="bounded", seed=seed), method, seed=seed, throw=False
    )
    return jx.compare(result.model, truth) if result.model else np.inf, result.diagnostics


def linear_growth(full: bool, out: Path) -> Row:
    sizes = 10.0 ** np.arange(-45, -14, 2 if full else 10)
    errors, diagnostics = zip(*(interpolate(FIRST_SEED, size, True) for size in sizes), strict=True)
    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="bound τ on the answers' error", ylabel="parameter error")
    axes.loglog(
        sizes,
        [d["stability_constant"] * s for d, s in zip(diagnostics, sizes, strict=True)],
        "--",
        label="computed C·τ",
    )
    axes.loglog(sizes, errors, "o", label="measured")
    axes.legend(title="interpolation at (3, 3)")
    figure.savefig(out / "stability.png", dpi=110)
    slope = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
    return {"decades of τ": round(np.log10(sizes[-1] / sizes[0])), "log-log slope": f"{slope:.3f}"}


def bound_holds(runs: int, direct: bool) -> Row:
    """Noise is drawn up to the limit that a nearly clean run computed."""
    ratios = []
    for seed in seeds(runs):
        size = interpolate(seed, 1e-50, direct)[1]["noise_limit"] * 10 ** -np.random.default_rng(
            seed
        ).uniform(0, 3)
        error, found = interpolate(seed, size, direct)
        if size <= found.get("noise_limit", 0):
            ratios.append(error / (found["stability_constant"] * size))
    held = f"{sum(ratio <= 1 for ratio in ratios)}/{len(ratios)}"
    return {
        "direct baselines": "yes" if direct else "no",
        "runs": runs,
        "held, of those claimed": held,
        "largest error ÷ Cτ": max(ratios),
    }


def isolation_limits(full: bool, out: Path) -> list[Row]:
    levels = [1e-7, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2] if full else [1e-5]
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.add_subplot(
        xlabel="relative Gaussian noise", ylabel="error", xscale="log", yscale="log"
    )
    rows = []
    for cap, colour, shift in ((None, "C0", 0.93), (CAP, "C1", 1.07)):
        for level in levels:
            outcomes = []
            for seed in seeds((10 if level == 1e-5 else 3) if full else 1):
                model = gaussian(16, 4, seed)
                oracle = oracle_of(model).with_noise(level, relative=True, seed=seed)
                outcomes.append(
                    attempt(
                        dataclasses.replace(oracle, max_token_norm=cap),
                        model,
                        jx.Isolation(),
                        seed=seed,
                    )
                )
            rows.append({"answers": f"noise {level:.0e}", "token cap": cap} | summarise(outcomes))
            for outcome in outcomes:
                axes.plot(
                    level * shift,
                    min(outcome.error, 1),
                    "o" if outcome.ok else "x",
                    color=colour,
                    ms=5,
                )
        axes.plot([], [], "o", color=colour, label=f"token norm ≤ {cap:g}" if cap else "no cap")
    axes.plot([], [], "kx", label="reported as not recovered")
    axes.legend(title="isolation at (16, 4)")
    figure.savefig(out / "noise.png", dpi=110)
    models = {seed: gaussian(16, 4, seed) for seed in seeds(10 if full else 1)}
    rounded = (
        attempt(oracle_of(model).rounded(digits=6), model, jx.Isolation(), seed=seed)
        for seed, model in models.items()
    )
    return [*rows, {"answers": "6 digits", "token cap": None} | summarise(rounded)]


def run(full: bool, out: Path) -> Tables:
    return {
        "Interpolation: error against τ": [linear_growth(full, out)],
        "Interpolation: the bound C·τ": [
            bound_holds(70 if full else 2, direct) for direct in (True, False)
        ],
        "Isolation at (16, 4)": isolation_limits(full, out),
    }
