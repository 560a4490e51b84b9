"""Damage each kind of file that we read, and run the commands on it.

    python tests/files/fuzzer.py FOLDER CASES [FIRST_SEED]

Every case must end within its time and memory: in success, or in one line and exit status 2.
`make fuzz` runs this. The default tests read fewer of the same cases, in their own process.
"""

import contextlib
import io
import json
import random
import shutil
import signal
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import orbax.checkpoint
import psutil
import safetensors.numpy
from flax import serialization, traverse_util
from typer.testing import CliRunner

from benchmarks.targets import flax_weights
from jax_extract.cli.commands import app

SECONDS = 20  # For one command.
SPARE_BYTES = 2**31  # Beyond what the process holds before the first case.
SIZES = [0, 1, 2, 3, 4, 7, -1, 2**31, 10**10, 2**63, 10**30]
VALUES = [*SIZES, None, True, "", "x", "2", 0.5, -1e308, 1e999, float("nan"), 10**400, [], {}]
VALUES += [[None], [[1]], {"a": None}, "\ud800", "\x00\n", "9" * 5000, "transformer"]
CELLS = ["", " ", "x", "-1", "1e999", "nan", '"', "1,5", "9" * 200_000, "\x00", "\r", "=A1", "²"]


class OvertimeError(BaseException):
    pass


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def damaged_bytes(data, rng):
    at, kind = int(len(data) * rng.random() ** 2), rng.randrange(5)
    middle = [b"", rng.randbytes(1), b"\xff" * 8, b"[" * 10**5, data[at : at + 20] * 2][kind]
    return data[:at] + (middle + data[at + len(middle) % 9 :] if kind else b"")


def damaged_value(value, rng):
    """Replace or remove one entry, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.08:
        return rng.choice(SIZES if type(value) is int and rng.random() < 0.6 else VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_value(value[key], rng)
    return value


def damaged_json(data, rng):
    return json.dumps(damaged_value(json.loads(data), rng)).encode()


def damaged_shape(shape, rng):
    shape = list(shape)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(shape))
        shape[at : at + rng.randrange(2)] = [rng.choice(SIZES)] * rng.choice([0, 1, 1, 1])
    return tuple(shape)


def damaged_safetensors(data, rng):
    (size,) = struct.unpack("<Q", data[:8])
    if rng.random() < 0.5:
        header = damaged_json(data[8 : 8 + size], rng)
        return struct.pack("<Q", len(header)) + header + data[8 + size :]
    return safetensors.numpy.save(damaged_arrays(safetensors.numpy.load(data), rng))


def damaged_arrays(arrays, rng):
    """Whole, well-formed arrays of other shapes, types or values."""
    every = rng.random() < 0.3
    extra = (rng.choice([0, 1, 2, 10**9]),) if every else ()
    for name in arrays if every else [rng.choice(list(arrays))]:
        shape = damaged_shape(arrays[name].shape, rng) if not every else extra + arrays[name].shape
        shape = [min(abs(size), 10**9) for size in shape]
        if np.prod(np.maximum(shape, 1), dtype=float) > 10**4:
            shape = [shape[0], *(min(size, 7) for size in shape[1:]), 0]
        dtype = rng.choice([arrays[name].dtype] * 4 + ["int8", "bool", "float16"])
        fill = rng.choice([arrays[name], arrays[name], np.array([np.nan, 1e308, 48])])
        with np.errstate(all="ignore"):
            arrays[name] = (np.resize(fill, shape) if all(shape) else np.zeros(shape)).astype(dtype)
    return arrays


def damaged_msgpack(data, rng):
    arrays = traverse_util.flatten_dict(serialization.msgpack_restore(data))
    return serialization.to_bytes(traverse_util.unflatten_dict(damaged_arrays(arrays, rng)))


def damaged_npy(data, rng):
    array, header = np.load(io.BytesIO(data)), io.BytesIO()
    kind = rng.choice([array.dtype.str] * 4 + ["|O", "<U0", "|V2", "<M8[s]", "<c8", [("a", "<f4")]])
    claims = {"descr": kind, "fortran_order": False, "shape": damaged_shape(array.shape, rng)}
    np.lib.format.write_array_header_1_0(header, claims | rng.choice([{}, {"shape": array.shape}]))
    return header.getvalue() + array.tobytes()


def damaged_npz(data, rng):
    whole, out, share = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO(), rng.choice([0.2, 1])
    state = rng.getstate()
    with zipfile.ZipFile(out, "w") as archive:
        for name in whole.namelist():
            if share == 1:  # The same damage to every array keeps them consistent.
                rng.setstate(state)
            entry = whole.read(name)
            archive.writestr(name, damaged_npy(entry, rng) if rng.random() < share else entry)
    return out.getvalue()


def damaged_csv(data, rng):
    rows = [line.split(",") for line in data.decode().splitlines()]
    row = rng.choice(rows)
    row[rng.randrange(len(row))] = rng.choice(CELLS)
    return rng.choice(["\n", "\r", "\r\n"]).join(map(",".join, rows)).encode()


def write_adapted(folder):
    """Adds an adapter to the small GPT-2 in the folder, and a second layer tied to its first."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    aliases = {name.replace("h.0", "h.1"): name for name in tensors}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", aliases)
    shapes = {"lora_A.weight": (1, 2), "lora_B.weight": (6, 1), "lora_magnitude_vector": (6,)}
    factors = {f"base_model.model.h.0.attn.c_attn.{n}": np.ones(s) for n, s in shapes.items()}
    safetensors.numpy.save_file(factors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "use_dora": True}
    options |= {"target_modules": ["c_attn"], "layers_to_transform": [0], "layers_pattern": "h"}
    options |= {"alpha_pattern": {"c_attn": 3}, "init_lora_weights": True}
    (folder / "adapter_config.json").write_text(json.dumps(options))


def write_checkpoints(folder):
    """Writes a checkpoint of each kind. Returns each of their files, with a way to damage it."""
    weights = flax_weights(2, 1, 2, 0)
    flat = traverse_util.flatten_dict(weights, sep="/")
    for name in ("hub", "plain"):
        (folder / name).mkdir(parents=True)
    (folder / "model.msgpack").write_bytes(serialization.to_bytes(weights))
    np.savez(folder / "model.npz", **flat)
    safetensors.numpy.save_file(flat, folder / "plain/part.safetensors")
    index = {"weight_map": dict.fromkeys(flat, "part.safetensors")}
    (folder / "plain/model.safetensors.index.json").write_text(json.dumps(index))
    shapes = {"c_attn.weight": (2, 6), "c_attn.bias": (6,), "c_proj.weight": (2, 2)}
    tensors = {f"h.0.attn.{name}": np.ones(shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "hub/model.safetensors")
    config = {"model_type": "gpt2", "n_head": 1, "scale_attn_weights": True, "id2label": {"0": "a"}}
    (folder / "hub/config.json").write_text(json.dumps(config))
    write_adapted(shutil.copytree(folder / "hub", folder / "lora"))
    handler = orbax.checkpoint.PyTreeCheckpointHandler(use_ocdbt=False)
    orbax.checkpoint.Checkpointer(handler).save(folder / "orbax", weights)
    return {
        "model.msgpack": damaged_msgpack,
        "model.npz": damaged_npz,
        "plain/part.safetensors": damaged_safetensors,
        "plain/model.safetensors.index.json": damaged_json,
        "hub/model.safetensors": damaged_safetensors,
        "hub/config.json": damaged_json,
        "lora/model.safetensors": damaged_safetensors,
        "lora/adapter_model.safetensors": damaged_safetensors,
        "lora/adapter_config.json": damaged_json,
        "orbax/_METADATA": damaged_json,
        "orbax/query.kernel/.zarray": damaged_json,
    }


def write_samples(folder):
    """Returns each file to damage, how to damage it, and the commands that read it."""
    samples = []
    for name, damage in write_checkpoints(folder).items():
        path = folder / Path(name).parts[0]
        verify = ("verify", folder / "R", path, "--layer", 0)
        samples.append((name, damage, [("inspect", path), verify]))
    model = folder / "model.msgpack"
    out = ("--out", folder / "out")
    for result, options in {"R": (), "exact": ("--digits", 30)}.items():
        run("extract", model, "--out", folder / result, *options)
        commands = [("verify", folder / result, model), ("export", folder / result, *out)]
        samples += [(f"{result}/result.json", damaged_json, commands)] * 2
        samples.append((f"{result}/arrays.safetensors", damaged_safetensors, commands))
    sweep = ("sweep", "--out", folder / "S", "--width", 1, "--heads", 1, "--seeds", 1)
    run(*sweep)
    np.save(folder / "readout.npy", np.ones(2))
    readout = ("extract", model, "--readout", folder / "readout.npy", "--max-queries", 0, *out)
    return [
        *samples,
        ("S/trials.csv", damaged_csv, [sweep]),
        ("readout.npy", damaged_npy, [readout]),
    ]


@contextlib.contextmanager
def damaged(path, damage, seed):
    """Damages a file for a while: mostly as `damage` does, and sometimes in its raw bytes."""
    rng = random.Random(seed)
    whole = path.read_bytes()
    path.write_bytes((damage if rng.random() < 0.75 else damaged_bytes)(whole, rng))
    yield
    path.write_bytes(whole)


def fault_of(command):
    signal.alarm(SECONDS)
    try:
        outcome = run(*command)
    except OvertimeError:
        return "no answer in time"
    finally:
        signal.alarm(0)
    lines = outcome.stderr.splitlines()
    bad = outcome.exit_code == 2 and (
        len(lines) != 1 or lines[0].startswith(("error: unexpected", "error: out of memory"))
    )
    return outcome.stderr[:500] if bad or outcome.exit_code not in (0, 1, 2) else None


def main(folder, cases, first=0):
    import resource  # Only Unix has it, and the default tests import this file everywhere.

    def overtime(*details):
        raise OvertimeError

    samples, faults = write_samples(folder), []
    signal.signal(signal.SIGALRM, overtime)
    cap = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    for seed in range(first, first + cases):
        name, damage, commands = samples[seed % len(samples)]
        for database in (folder / "S").glob("*.sqlite*"):  # Without it, trials.csv is read.
            database.unlink()
        with damaged(folder / name, damage, seed):
            found = {command[0]: fault_of(command) for command in commands}
        faults += [(seed, name, command, fault) for command, fault in found.items() if fault]
        shutil.rmtree(folder / "out", ignore_errors=True)
    print(json.dumps({"cases": cases, "faults": faults}, indent=1))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), *map(int, sys.argv[2:]))
