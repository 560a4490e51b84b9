"""A program written against release 0.1.0 (e9993b9), and the results that it saved.

It uses every public name, argument, field and flag, and nothing else. Never edit it: a later
release adds a file of its own beside it.
"""

import csv
import dataclasses
import json
import pickle
import subprocess
import sys
from importlib import resources
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import orbax.checkpoint
import pytest
from flax import linen, nnx, serialization
from typer.testing import CliRunner

import jax_extract as jx
from jax_extract.cli import app
from jax_extract_models import FlaxAttention, OneLayerTransformer, PaperAttention

FIXTURES = Path(__file__).parents[1] / "fixtures"
DEMO = resources.files("jax_extract_models") / "checkpoints"
W = np.array([[[0.5, -1.0], [2.0, 0.25]], [[-0.75, 0.5], [1.0, 1.5]]])
V = np.array([[1.0, -2.0], [0.5, 3.0]])
BIASES = {"w": [[0.25, 0.0], [-0.5, 1.0]], "skip": [1.0, 0.5], "offset": -0.125}
X = np.random.default_rng(0).normal(size=(5, 3, 2))
RECORD = {
    *("format_version", "ok", "status", "message", "method", "seed", "heads", "queries"),
    *("queries_by_stage", "check_queries", "longest", "largest_token", "seconds", "residual"),
    *("error_estimate", "detection_floor", "noise", "diagnostics", "model", "settings"),
    *("environment", "source"),
}


def layer(params, X):
    return jnp.sum(jax.nn.softmax(params[0] @ X[-1] @ X.T) * (params[1] @ X.T))


def command(*arguments, status=0):
    outcome = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == status, outcome.output
    return json.loads(outcome.stdout) if "--json" in arguments else outcome.stdout


def test_names():
    names = {"Attention", "ExtractionError", "Interpolation", "Isolation", "Oracle", "Result"}
    names |= {"Status", "Transformer", "compare", "export", "extract", "extract_transformer"}
    assert names | {"interpolation_trials", "load"} <= set(jx.__all__) & set(dir(jx))
    statuses = (
        "recovered insufficient_precision too_many_heads too_few_heads unexpected_biases "
        "not_attention unexplained_residual non_finite_answer wrong_shape budget_spent "
        "limit_exceeded hidden_head not_relu"
    )
    assert all(jx.Status[name.upper()] == name for name in statuses.split())


def test_models():
    model = jx.Attention(W=W, v=V, **BIASES, digits=None)
    assert (model.heads, model.width, model.digits, model.offset) == (2, 2, None, -0.125)
    for name, given in ({"W": W, "v": V} | BIASES).items():
        assert isinstance(getattr(model, name), np.ndarray | np.float64)
        assert np.array_equal(getattr(model, name), given)
    assert model(X.tolist()).dtype == np.float64
    with jax.enable_x64(True):
        np.testing.assert_allclose(jx.Attention(W, V)(X), [layer((W, V), x) for x in X])
    assert isinstance(model(jnp.asarray(X)), np.ndarray)
    exact = jx.Attention(W, V, **BIASES, digits=40)
    assert all(isinstance(a, mpmath.mpf) for a in (exact.W[0, 0, 0], exact.offset, exact(X)[0]))
    assert jx.compare(model=exact, truth=pickle.loads(pickle.dumps(model))) == 0
    wide = jx.Attention(W, V[..., None] * [1, 2, 3])
    assert (wide(X).shape, wide.skip.shape, wide.offset.shape) == ((5, 3), (2, 3), (3,))
    network = jx.Transformer(W=W, a=[2.0], b=V[None], digits=None)
    assert (network.heads, network.width, network.units, network.digits) == (2, 2, 1, None)
    assert (network.a.shape, network.b.shape) == ((1,), (1, 2, 2))
    np.testing.assert_allclose(network(X) - network(-X), network.attention(X))


def test_oracles(tmp_path):
    model, shared = jx.Attention(W, V), {"width": 2, "max_token_norm": 50.0}
    paper = PaperAttention(heads=2, deviation=1.0, param_dtype=jnp.float32)
    twin = paper.twin({"params": {"W": W, "v": V}})
    oracles = [
        jx.Oracle.from_jax(fn=layer, params=(W, V), dtype="float64", outputs=None, **shared),
        jx.Oracle.from_jax(lambda X: layer((W, V), X), dtype=jnp.float32, **shared),
        jx.Oracle.from_batched(fn=model, dtype=np.float64, outputs=None, **shared),
        jx.Oracle.from_mpmath(fn=twin, digits=30, outputs=None, **shared),
        jx.Oracle.from_flax(paper, {"params": {"W": W, "v": V}}, readout=None, seed=0, **shared),
    ]
    plain = oracles[2]
    oracles += [
        plain.with_noise(size=1e-7, kind=k, relative=True, seed=1) for k in ("gaussian", "bounded")
    ]
    oracles += [plain.rounded(digits=7), plain.rounded(bits=24)]
    for oracle in oracles:
        assert isinstance(oracle, jx.Oracle)
        assert (oracle.width, oracle.outputs, oracle.max_token_norm) == (2, None, 50)
        np.testing.assert_allclose(oracle(X).astype(float), model(X), rtol=1e-4)
    assert [(o.dtype, o.digits) for o in oracles[1:4:2]] == [("float32", None), (None, 30)]
    assert dataclasses.replace(plain, max_token_norm=None)(100 * X).shape == (5,)

    live = nnx.MultiHeadAttention(1, 2, rngs=nnx.Rngs(0))
    assert jx.Oracle.from_flax(module=live, variables=None, width=2, readout="all")(X).shape == (
        5,
        2,
    )
    module = FlaxAttention(heads=1, head_size=2, out_features=3, use_bias=True, scalar=False)
    variables = module.init(jax.random.key(0), X)
    (tmp_path / "checkpoint_3").write_bytes(serialization.to_bytes(variables))
    options = {"layer": 0, "step": 3, "seed": 1, "max_token_norm": 50.0}
    for more in ({"dtype": "float32"}, {"digits": 20}):
        oracle = jx.Oracle.from_checkpoint(path=tmp_path, readout=[0, 1, 0], **options, **more)
        np.testing.assert_allclose(
            oracle(X).astype(float), module.apply(variables, X)[:, 1], atol=1e-2
        )


def test_an_extraction_its_result_and_its_export(tmp_path):
    truth = jx.Attention(W, V, **BIASES)
    oracle = jx.Oracle.from_batched(truth, width=2)
    options = {
        "seed": 3,
        "throw": True,
        "max_queries": 20_000,
        "tolerance": 1e-8,
        "progress": False,
    }
    result = jx.extract(oracle=oracle, method=jx.Isolation(), **options)
    assert isinstance(result, jx.Result)
    assert (result.ok, result.status, result.method) == (True, jx.Status.RECOVERED, "isolation")
    assert jx.compare(result.model, truth) < 1e-8
    assert result.queries == sum(result.queries_by_stage.values()) > 0
    figures = result.residual, result.error_estimate, result.detection_floor, result.noise
    assert all(0 < figure < 1e-6 for figure in figures)
    assert min(result.check_queries, result.longest, result.largest_token, result.seconds) > 0
    assert (result.seed, result.source, result.readout, result.diagnostics) == (3, {}, None, {})
    assert result.message.startswith("Recovered 2 heads")
    assert (result.settings["tolerance"], result.settings["max_queries"]) == (1e-8, 20_000)
    assert (result.settings["method"], result.settings["oracle"]["width"]) == ({}, 2)
    assert {"jax-extract", "jax", "flax", "numpy", "mpmath", "device"} <= result.environment.keys()

    for force in (False, True):
        result.save(folder=tmp_path / "R", force=force, truth=truth)
        written = jx.export(
            result=jx.load(folder=tmp_path / "R"), folder=tmp_path / "E", force=force
        )
    with pytest.raises(FileExistsError):
        result.save(tmp_path / "R")
    assert json.loads((tmp_path / "R" / "result.json").read_text()).keys() >= RECORD
    assert written.module == "flax.linen.MultiHeadDotProductAttention"
    assert written.arguments == json.loads((written.folder / "module.json").read_text())
    with jax.enable_x64(True):
        variables = orbax.checkpoint.StandardCheckpointer().restore(written.folder)
        outputs = linen.MultiHeadDotProductAttention(**written.arguments).apply(variables, X)
        np.testing.assert_allclose((outputs + X @ np.load(written.skip))[:, -1, 0], truth(X))


def test_interpolation_and_failures():
    twin = PaperAttention(2).twin({"params": {"W": W, "v": V}})
    oracle = jx.Oracle.from_mpmath(twin, width=2, digits=50)
    method = jx.Interpolation(
        heads=2, max_heads=None, affine=False, direct_baselines=False, scale=1
    )
    assert (method.heads, method.max_heads, method.scale) == (2, None, 1)
    assert (method.affine, method.direct_baselines) == (False, False)
    result = jx.extract(oracle, method)
    assert (result.method, result.queries, result.longest) == ("interpolation", 29, 5)
    assert jx.compare(result.model, jx.Attention(W, V)) < 1e-30
    stability = {"stability_constant", "noise_limit", "pole_separation", "matching_margin"}
    assert result.diagnostics.keys() == stability | {"digits_needed"}
    assert jx.extract(oracle, jx.Interpolation(max_heads=3, affine=None)).queries == 43
    with pytest.raises(jx.ExtractionError) as caught:
        jx.extract(oracle, jx.Interpolation(heads=1))
    assert caught.value.result.status is jx.Status.TOO_MANY_HEADS
    assert jx.extract(oracle, max_queries=10, throw=False).status is jx.Status.BUDGET_SPENT


def test_every_output():
    truth = jx.Attention(W, V[..., None] * [[1, 2, 3], [3, -1, 0]])
    result = jx.extract(jx.Oracle.from_batched(truth, width=2, outputs=3))
    assert jx.compare(result.model, truth) < 1e-9


def test_a_transformer():
    module = OneLayerTransformer(
        heads=1, head_size=2, units=3, out_features=2, param_dtype=jnp.float32
    )
    oracle = jx.Oracle.from_flax(
        module, module.init(jax.random.key(0), X), width=2, dtype="float64"
    )
    options = {
        "seed": 1,
        "throw": False,
        "max_queries": 20_000,
        "tolerance": 1e-6,
        "progress": False,
    }
    result = jx.extract_transformer(oracle=oracle, method=None, **options)
    assert result.ok
    assert result.queries_by_stage["odd part"] > 0
    np.testing.assert_allclose(result.model(X), oracle(X), atol=1e-6)


def test_trials():
    options = {"scale": 0.75, "noise": 0.0, "tolerance": 1e-2, "direct_baselines": True}
    with jax.enable_x64(True):
        trials = jax.device_get(jx.interpolation_trials(W=W[:1], v=V[:1], seeds=0, **options))
    assert trials._fields == ("W", "v", "error", "ok", "margin")
    assert trials.ok
    np.testing.assert_allclose(trials.W, W[:1], atol=1e-9)


@pytest.mark.parametrize("name", ["float", "mpmath", "transformer"])
def test_results_of_format_1(name, tmp_path):
    folder = FIXTURES / f"format1_{name}"
    saved, result = json.loads((folder / "result.json").read_text()), jx.load(folder)
    for field in RECORD - {"format_version", "heads", "model"}:
        assert getattr(result, field) == saved[field]
    if name == "transformer":
        truth = jx.Transformer(W[:1], [1.0, -2.0], [[[1.0, 0.5]], [[-0.25, 1.0]]])
    else:
        truth = jx.Attention(W, V, **BIASES)
    assert jx.compare(result.model, truth) < (1e-35 if name == "mpmath" else 1e-9)
    np.testing.assert_allclose(result.model(X).astype(float), truth(X), atol=1e-9)
    result.save(tmp_path / "again")
    assert jx.compare(jx.load(tmp_path / "again").model, result.model) == 0
    assert jx.export(result, tmp_path / "E").folder.is_dir()


def test_the_command_line(tmp_path):
    run, R = tmp_path / "run", tmp_path / "R"
    run.mkdir()
    variables = FlaxAttention(1, 2).init(jax.random.key(0), X)
    (run / "checkpoint_3").write_bytes(serialization.to_bytes(variables))
    listed = command("inspect", run, "--step", 3, "--json")
    assert listed.keys() >= {"path", "step", "layers", "ema_layers"}
    shape = {"index", "name", "width", "heads", "head_size", "outputs", "dtype", "biases"}
    assert listed["layers"][0].keys() >= shape | {"supported", "reason", "queries"}
    assert listed["layers"][0]["queries"].keys() >= {"isolation", "interpolation"}

    np.save(tmp_path / "readout.npy", [1.0, 2.0])
    for options in (
        "--layer 0 --step 3 --seed 2 --method isolation --precision float32 --device cpu",
        "--readout all --method auto --tolerance 1e-6 --max-queries 20000 --precision float64",
        "--readout 1 --method interpolation --heads 1 --round-bits 50",
        "--max-heads 2 --digits 40 --max-token-norm 100",
        "--noise 1e-9 --noise-kind bounded --relative-noise",
        "--noise 1e-9 --noise-kind gaussian --round-digits 12",
    ):
        readout = [] if "--readout" in options else ["--readout", tmp_path / "readout.npy"]
        found = command("extract", run, "--out", R, "--force", "--json", *options.split(), *readout)
        assert found.keys() >= RECORD | {"error"}
        assert found["error"] < 1e-3
    assert jx.load(R).readout.tolist() == [1, 2]
    assert jx.load(R).source.keys() >= {"path", "step", "layer", "distortions", "error", "notes"}
    verified = command("verify", R, run, "--digits", 30, "--layer", 0, "--step", 3, "--json")
    assert verified.keys() >= {"ok", "residual", "error", "allowed", "queries", "digits"}
    assert "Exported" in command("export", R, "--out", tmp_path / "E", "--force")
    command("extract", run, "--out", tmp_path / "F", "--max-queries", 0, status=1)
    assert command("inspect", tmp_path / "none", "--json", status=2)["status"] == "bad_input"

    demo = command("demo", "--transformer", "--out", R, "--device", "cpu", "--force", "--json")
    again = command(
        "extract", DEMO / "transformer", "--transformer", "--out", R, "--force", "--json"
    )
    assert demo["model"] == again["model"] == {"kind": "transformer", "digits": None}

    grid = "--width 1 --heads 1 --method isolation,interpolation --precision float64 --noise 0"
    command("sweep", "--out", tmp_path / "S", *grid.split(), "--seeds", 1, "--device", "cpu")
    rows = list(csv.DictReader((tmp_path / "S" / "trials.csv").read_text().splitlines()))
    columns = "width heads method precision noise seed error ok status error_estimate residual"
    assert rows[0].keys() >= {*columns.split(), "queries", "check_queries", "seconds"}
    assert [row["ok"] for row in rows] == ["True", "True"]
    assert all((tmp_path / "S" / name).is_file() for name in ("success.png", "error.png"))


def test_python_dash_m():
    shown = subprocess.run([sys.executable, "-m", "jax_extract", "--help"], capture_output=True)
    assert (shown.returncode, b"extract" in shown.stdout) == (0, True)
