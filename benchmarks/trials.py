"""Jitted trials: interpolation beside the same in batched NumPy, and the fit beside a loop."""

import time
from pathlib import Path

import jax
import numpy as np

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, WRONG, Row, Tables, attempt, best_times
from benchmarks.targets import oracle_of
from jax_extract.methods.interpolation.matching import Decoded, assign, match_columns, match_rows
from jax_extract.methods.interpolation.schedule import Schedule


def numpy_decode(R: np.ndarray) -> Decoded:
    """Two heads' poles and residues, with LAPACK's batched solver and the quadratic formula."""
    m = np.arange(1.0, 5)
    differences = np.diff(R[..., None] * m[:, None] ** np.arange(3), 2, axis=-2)
    constant, linear = np.moveaxis(
        np.linalg.solve(differences[..., :2], -differences[..., 2:]), -2, 0
    )
    r = abs(linear + [-1, 1] * np.sqrt(abs(linear**2 - 4 * constant))) / 2
    shares = r[..., None, :] / (m[:2, None] + r[..., None, :])
    return Decoded(np.log(r), np.linalg.solve(shares, R[..., :2, None])[..., 0])


def numpy_row_fit(R: np.ndarray, scores: np.ndarray, values: np.ndarray) -> Decoded:
    """The product's row fit. Arrays are [samples or heads, trials, columns, rows]."""
    n = scores.shape[2]
    scores = np.concatenate([scores, scores[:, :, :1] + scores[:, :, 1:]], axis=2)
    constant = np.broadcast_to((np.arange(2 * n - 1) > 0)[:, None], R.shape).astype(float)

    def project(own: list[np.ndarray], right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Least squares on each decoding's own unknowns: the scores' parts, and the rest."""
        work, steps = np.concatenate([own, right]), []
        for _ in own:
            steps.append(
                (work[1:] * work[0]).sum(axis=1) / np.maximum((work[0] ** 2).sum(axis=0), 1e-300)
            )
            work = work[1:] - work[0] * steps[-1][:, None]
        second = steps[1][1:] - steps[1][0] * steps[2]
        return np.array(
            [steps[0][2:] - steps[0][0] * second - steps[0][1] * steps[2], second]
        ), work

    for step in range(4):
        r = np.exp(scores)[:, None]
        p = r / (r + np.arange(1.0, 5)[:, None, None, None])
        own, misfit = (
            [*(values[:, None] * p * (1 - p)), constant],
            R - (values[:, None] * p).sum(axis=0),
        )
        if step == 3:
            break
        solved, left = project(own, np.concatenate([misfit[None], p[: 2 * bool(step)]]))
        moves = solved[:, 0]
        if step:
            normal = np.einsum("istcr,jstcr->trij", left[1:], left)
            change = np.linalg.solve(normal[..., 1:], normal[..., :1]).transpose(2, 0, 3, 1)
            moves, values = moves - (solved[:, 1:] * change).sum(axis=1), values + change
        scores = scores + np.clip(moves, -0.3, 0.3)
    units = np.broadcast_to(np.eye(4)[:, :, None, None, None], (4, *R.shape))
    variances = (project(own, units)[0] ** 2).sum(axis=1)
    trust = variances[:, :, 1:n] / (
        variances[:, :, 1:n] + variances[:, :, n:] + variances[:, :, :1]
    )
    scores[:, :, 1:n] += trust * (scores[:, :, n:] - scores[:, :, :1] - scores[:, :, 1:n])
    return Decoded(np.moveaxis(scores[:, :, :n], 0, -1), np.moveaxis(values, 0, -1))


def numpy_trials(W: np.ndarray, v: np.ndarray, row_fit: bool) -> np.ndarray:
    """Each trial's error. Without the row fit this is the paper's plain decoder."""
    groups = range(0, len(W), 100)
    return np.concatenate([numpy_group(W[k : k + 100], v[k : k + 100], row_fit) for k in groups])


def numpy_group(W: np.ndarray, v: np.ndarray, row_fit: bool) -> np.ndarray:
    count, heads, width = v.shape
    schedule = Schedule(width, heads)
    bases = 0.75 * np.linalg.qr(np.random.default_rng(0).normal(size=(2, count, width, width)))[0]
    u, q = np.concatenate([bases, bases[:, :, :1] + bases[:, :, 1:]], axis=2)
    rows, columns = schedule.indices()
    r = np.exp((u[:, None] @ W @ q[:, None].mT)[:, :, rows, columns].mT)[:, :, None]
    baselines = q @ v.sum(axis=1)[..., None]
    answers = baselines[:, columns] + np.vecdot(
        r / (r + np.array(schedule.copies)[:, None]), (u @ v.mT)[:, rows, None]
    )

    left, right = np.linalg.inv(bases)
    total = left @ numpy_decode(answers[:, :width] - baselines[:, :1]).values.sum(
        axis=2, keepdims=True
    )
    R = answers - np.concatenate([baselines[:, :1], q[:, 1:] @ total], axis=1)[:, columns]
    decoded = numpy_decode(R)
    table = Decoded(
        *(
            part[:, : width * schedule.all_columns].reshape(count, -1, width, heads)
            for part in decoded
        )
    )
    first, others = table.at(np.s_[:, :1]), table.at(np.s_[:, 1:width])
    order = match_columns(first, others, table.at(np.s_[:, width:]), 1.0)[0]
    scores = np.concatenate(
        [first.scores, np.take_along_axis(others.scores, order, axis=3)], axis=1
    )
    if row_fit:
        arrays = R[:, : 1 - width].reshape(count, -1, width, 4), scores, first.values
        scores, values = numpy_row_fit(
            *(np.ascontiguousarray(np.moveaxis(a, -1, 0)) for a in arrays)
        )
        first = Decoded(scores[:, :1], values)
    order = match_rows(
        *(decoded.at(np.s_[:, at]) for at in (np.s_[:1], np.s_[1:width], np.s_[1 - width :]))
    )[0]
    order = np.concatenate([np.broadcast_to(np.arange(heads), (count, 1, heads)), order], axis=1)
    found_W = (
        left[:, None]
        @ np.take_along_axis(scores, order[:, None], axis=3).transpose(0, 3, 2, 1)
        @ right[:, None].mT
    )
    found_v = (left @ np.take_along_axis(first.values[:, 0], order, axis=2)).mT
    costs = np.maximum(
        np.linalg.norm(found_W[:, None] - W[:, :, None], axis=(3, 4))
        / np.linalg.norm(W, axis=(2, 3))[..., None],
        np.linalg.norm(found_v[:, None] - v[:, :, None], axis=3)
        / np.linalg.norm(v, axis=2)[..., None],
    )
    return np.take_along_axis(costs, assign(costs)[0][..., None], axis=2).max(axis=(1, 2))


def compare_ways(width: int, count: int, checked: int) -> Row:
    rng = np.random.default_rng(FIRST_SEED)
    W, v = rng.normal(size=(count, 2, width, width)), rng.normal(size=(count, 2, width))

    def jitted() -> np.ndarray:
        with jax.enable_x64(True):
            return jax.device_get(jx.interpolation_trials(W, v, np.arange(count)))

    jobs = {
        "jax": jitted,
        "same": lambda: numpy_trials(W, v, True),
        "plain": lambda: numpy_trials(W, v, False),
    }
    times, trials, agreed = best_times(jobs, 7), jitted(), []
    for k in range(checked):
        result = jx.extract(
            oracle_of(jx.Attention(W[k], v[k])), jx.Interpolation(heads=2), seed=k, throw=False
        )
        if result.ok and trials.ok[k]:
            gap = jx.compare(jx.Attention(trials.W[k], trials.v[k]), result.model)
            agreed.append(gap <= result.error_estimate + trials.error[k])
    return {
        "(d, H)": f"({width}, 2)",
        "trials a second": count / times["jax"],
        "the same in NumPy": count / times["same"],
        "plain decoder in NumPy": count / times["plain"],
        "recovered by each": ", ".join(
            str(np.sum(errors < WRONG))
            for errors in (trials.error, jobs["same"](), jobs["plain"]())
        ),
        "agree with extract": f"{sum(agreed)}/{len(agreed)}",
    }


def beside_a_loop(noise: float, count: int, looped: int) -> Row:
    """`fit_trials` at (8, 4), and `extract` on the first of the same targets. Both are warm."""
    rng = np.random.default_rng(FIRST_SEED)
    W, v = rng.normal(size=(count, 4, 8, 8)), rng.normal(size=(count, 4, 8))

    def jitted() -> np.ndarray:
        with jax.enable_x64(True):
            seeds = FIRST_SEED + np.arange(count)
            return np.asarray(jx.fit_trials(W, v, seeds, queries=4000, noise=noise).error)

    def one(k: int) -> tuple[bool, int]:
        truth = jx.Attention(W[k], v[k])
        oracle = oracle_of(truth)
        oracle = oracle.with_noise(noise, relative=True, seed=k) if noise else oracle
        outcome = attempt(oracle, truth, seed=FIRST_SEED + k)
        return outcome.ok and outcome.error < WRONG, outcome.queries

    rates = []
    for job, size in (jitted, count), (lambda: [one(k) for k in range(looped)], looped):
        job()
        started = time.perf_counter()
        rates.append((job(), size / (time.perf_counter() - started)))
    (errors, ours), (runs, theirs) = rates
    return {
        "noise": noise,
        "recovered": f"{np.sum(errors < WRONG)}/{count}",
        "median error": float(np.median(errors)),
        "trials a second": ours,
        "extract: recovered": f"{sum(is_right for is_right, _ in runs)}/{looped}",
        "extract: median queries": int(np.median([queries for _, queries in runs])),
        "extract: trials a second": theirs,
        "ratio": ours / theirs,
    }


def run(full: bool, out: Path) -> Tables:
    sizes = (200, 8) if full else (20, 2)
    return {
        "1,000 warm trials": [compare_ways(width, 1000, 50 if full else 3) for width in (3, 8)],
        "fit_trials at (8, 4), with 4,000 queries": [beside_a_loop(n, *sizes) for n in (0.0, 1e-4)],
    }
