import csv

import jax
import numpy as np
import pytest

import jax_extract as jx
from jax_extract.experiments import sweep
from support import batched, cli

RNG = np.random.default_rng(0)
W, V = RNG.normal(size=(200, 2, 3, 3)), RNG.normal(size=(200, 2, 3))


def test_trials_recover_what_extract_recovers_and_a_failure_is_a_value():
    broken = W.copy()
    broken[-1] = np.nan
    with jax.enable_x64(True):
        trials = jax.device_get(jx.interpolation_trials(broken, V, np.arange(200)))
    assert trials.ok.sum() >= 197
    assert (trials.ok[-1], trials.error[-1]) == (False, np.inf)
    for k in range(5):
        truth, found = jx.Attention(W[k], V[k]), jx.Attention(trials.W[k], trials.v[k])
        result = jx.extract(batched(truth), jx.Interpolation(heads=2))
        assert trials.error[k] == pytest.approx(jx.compare(found, truth), rel=1e-6, abs=0)
        assert jx.compare(found, result.model) <= result.error_estimate + trials.error[k]


def test_trials_run_under_the_callers_jit_and_vmap():
    def one(noise):
        return jx.interpolation_trials(W[0], V[0], jax.random.key(0), noise=noise).error

    with jax.enable_x64(True):
        low, high = np.asarray(jax.jit(jax.vmap(one))(np.array([1e-13, 1e-11])))
    assert high / low == pytest.approx(100, rel=0.2)


def test_trials_refuse_to_run_without_x64():
    with pytest.raises(ValueError, match="x64"):
        jx.interpolation_trials(W, V, np.arange(200))


@pytest.mark.parametrize("method", ["interpolation", "isolation"])
def test_a_sweep_compiles_once_a_shape(method, compilations):
    rows = [sweep.run_trial(sweep.Trial(5, 2, method, "float64", 1e-12, seed)) for seed in range(2)]
    compilations.clear()
    rows += [
        sweep.run_trial(sweep.Trial(5, 2, method, "float64", 1e-12, seed)) for seed in range(2, 8)
    ]
    assert sum(row["ok"] for row in rows) >= 4
    # Whether a run needs its polish, or a failure its longer queries, shows only when it happens.
    assert len(compilations) <= 2


def test_an_interrupted_sweep_resumes_with_no_row_lost_or_doubled(tmp_path, monkeypatch):
    arguments = (
        "sweep",
        "--out",
        tmp_path,
        "--width",
        2,
        "--heads",
        1,
        "--precision",
        "float64,30",
        "--seeds",
        2,
    )
    log, run_trial, ran = tmp_path / "trials.csv", sweep.run_trial, []

    def interrupted(trial):
        ran.append(trial)
        if len(ran) == 4:
            raise KeyboardInterrupt
        return run_trial(trial)

    monkeypatch.setattr(sweep, "run_trial", interrupted)
    assert cli(*arguments).exit_code == 130
    kept = log.read_text().splitlines()[:3]
    log.write_bytes(log.read_bytes()[:-5])
    assert cli(*arguments).exit_code == 0
    rows = list(csv.DictReader(log.read_text().splitlines()))
    assert len({(row["method"], row["precision"], row["seed"]) for row in rows}) == len(rows) == 6
    assert log.read_text().splitlines()[:3] == kept
    assert len(ran) == 4 + 4
    assert all(row["ok"] == "True" and float(row["error"]) < 1e-9 for row in rows)
    assert {"success.png", "error.png"} < {path.name for path in tmp_path.iterdir()}


def test_a_sweep_leaves_a_foreign_file_alone(tmp_path):
    (tmp_path / "trials.csv").write_text("my,own\n1,2")
    assert cli("sweep", "--out", tmp_path).exit_code == 2
    assert (tmp_path / "trials.csv").read_text() == "my,own\n1,2"
