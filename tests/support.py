"""Black boxes and helpers for the tests, written apart from the code under test."""

import json
import os
import subprocess
import sys

import mpmath
import numpy as np
from typer.testing import CliRunner

import jax_extract as jx
from jax_extract.cli.commands import app
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View


def numpy_box(model):
    """The defining formula, on NumPy batches."""

    def answer(X):
        q = X[:, -1]
        scores = np.einsum("bnd,bhd->bhn", X, np.einsum("hde,be->bhd", model.W, q) + model.w)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        return model.offset + q @ model.skip + np.einsum("bhn,bnd,hd->b", weights, X, model.v)

    return answer


def mpmath_box(model):
    """The defining formula, on one sequence of mpmath numbers."""

    def answer(X):
        total = model.offset + mpmath.fdot(model.skip, X[-1])
        for W, w, v in zip(model.W, model.w, model.v, strict=True):
            b = [mpmath.fdot(row, X[-1]) + bias for row, bias in zip(W, w, strict=True)]
            weights = [mpmath.exp(mpmath.fdot(x, b)) for x in X]
            total += mpmath.fdot(weights, [mpmath.fdot(x, v) for x in X]) / mpmath.fsum(weights)
        return total

    return answer


def batched(model, spoil=lambda answers: answers, **options):
    return jx.Oracle.from_batched(
        lambda X: spoil(numpy_box(model)(X)), width=model.width, **options
    )


def view_of(oracle):
    """As a method sees a black box, with one number an answer."""
    return View.of(Meter(oracle)).but(readout=np.ones(1))


def exact(model, digits=50):
    return jx.Oracle.from_mpmath(mpmath_box(model), width=model.width, digits=digits)


class Counted:
    """Records, from outside, the length and the largest token of every sequence it is given."""

    def __init__(self, fn):
        self.fn, self.lengths, self.largest = fn, [], 0.0

    def __call__(self, X):
        batch = np.array(X if isinstance(X, np.ndarray) else [X], dtype=float)
        self.lengths += [batch.shape[1]] * len(batch)
        self.largest = max(self.largest, np.linalg.norm(batch, axis=2).max())
        return self.fn(X)


def contents(folder):
    """Every file below a folder, by its relative name."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def cli_json(*arguments, status=0):
    outcome = cli(*arguments, "--json")
    assert outcome.exit_code == status, outcome.output
    return json.loads(outcome.stdout)


def start_python(code, *arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        out, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out
