"""Every layout, at random sizes: a layer is read exactly, or refused."""

import json

import jax
import numpy as np
import pytest

import jax_extract as jx
from checkpoints.writers import WRITERS, torch, written
from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError, Leaf
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.reading import CROSS_ATTENTION
from jax_extract.checkpoints.running.target import open_target

SEEDS = range(4)
WITHIN = ["q_norm/scale", "distance_embedding/weight", "sinks", "gate/kernel", "temperature"]
WITHIN += ["adapter/kernel", "rel_pos_h", "bias_k", "never_heard_of/kernel"]
OPTIONS = [
    {"attn_logit_softcapping": 30},
    {"use_alibi": True},
    {"never_heard_of": False},
    {"qk_layernorm": True},
]
OPTIONS += [{"clip_qkv": 8}, {"query_pre_attn_scalar": 7}, {"attention_multiplier": 0.1}]
OPTIONS += [{"use_sinks": True}, {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}]
OPTIONS += [{"position_embedding_type": "relative_key"}, {"attention_chunk_size": 2}]
HARMLESS = {"attention_dropout": 0.1, "hidden_act": "gelu", "use_cache": True, "alibi": False}


@pytest.fixture(autouse=True)
def ample_memory(monkeypatch):
    """Asking the system for its limit takes longer than reading any of these arrays."""
    monkeypatch.setattr("jax_extract.common.memory.limit", lambda: 2**32)


def assert_exact(model, folder, index, assume):
    """The truth that `verify` uses, which needs no compilation."""
    truth = open_target(folder, layer=index, readout="all", assume=assume).truth()
    X = np.random.default_rng(0).normal(size=(2, 4, len(model.layers[0].offset)))
    assert truth.width == X.shape[2]
    np.testing.assert_allclose(truth(X), model.answers(index, X), atol=1e-10, rtol=0)


@pytest.mark.parametrize("name", WRITERS)
def test_each_layout_is_read_exactly(name, tmp_path):
    for seed in SEEDS:
        model = written(name, np.random.default_rng([seed, *name.encode()]))
        model.config |= HARMLESS if seed % 2 else {}
        model.arrays |= {"embed/embedding": np.ones((4, 4)), "step": np.array(3)}
        folder, last = model.save(tmp_path / str(seed)), len(model.layers) - 1
        assert len(catalogue(open_checkpoint(folder, assume=model.assume)).layers) == last + 1
        assert_exact(model, folder, last, model.assume)


@pytest.mark.parametrize("name", [name for name, w in WRITERS.items() if not w.model_type])
def test_what_a_file_does_not_record_is_asked_for(name, tmp_path):
    """Each refusal must name one more thing to assume, until the layer is read."""
    for seed in SEEDS:
        model, assume = written(name, np.random.default_rng([seed, *name.encode()])), {}
        folder = model.save(tmp_path / str(seed))
        while True:
            try:
                assert_exact(model, folder, 1, assume)
                break
            except CheckpointError as error:
                refusal = str(error)
            named = [key for key in model.assume if f"--assume {key}=" in refusal]
            assert set(named) - set(assume), refusal
            assume |= {key: model.assume[key] for key in named}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stray_array_is_refused_and_keeps_the_numbering(name, tmp_path):
    for seed in SEEDS[:3]:
        rng = np.random.default_rng([seed, *name.encode()])
        model, stray = written(name, rng), rng.choice(WITHIN)
        model.arrays[model.prefixes[0] + stray] = rng.normal(size=rng.choice([2, 4], seed % 3 + 1))
        folder = model.save(tmp_path / str(seed))
        with pytest.raises(CheckpointError, match=r"plain attention lacks|normalises|adapter"):
            open_target(folder, layer=0, assume=model.assume)
        if len(model.prefixes) > 1:
            assert_exact(model, folder, 1, model.assume)


@pytest.mark.parametrize("name", WRITERS)
def test_a_config_option_that_changes_attention_is_refused(name, tmp_path):
    rng = np.random.default_rng(list(name.encode()))
    model = written(name, rng)
    folder = model.save(tmp_path / "M")
    for option in OPTIONS:
        (folder / "config.json").write_text(json.dumps(model.config | option))
        with pytest.raises(CheckpointError, match=next(iter(option))):
            open_target(folder, layer=0, assume=model.assume)


@pytest.mark.parametrize("name", ["maxtext fused", "t5x scanned", "uva"])
def test_the_black_box_is_the_layer_too(name, tmp_path):
    model = written(name, np.random.default_rng(1))
    folder = model.save(tmp_path / "M")
    oracle = jx.Oracle.from_checkpoint(folder, layer=1, readout="all", assume=model.assume)
    X = np.random.default_rng(0).normal(size=(2, 4, oracle.width))
    np.testing.assert_allclose(oracle(X), model.answers(1, X), atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ["falcon", "gemma", "gpt2", "maxtext fused", "t5x scanned"])
def test_weights_go_back_where_they_were_read_from(name, tmp_path):
    model = written(name, np.random.default_rng(0), (2, 12, 3, 3, 4))
    storage = open_target(model.save(tmp_path / "M"), layer=1, assume=model.assume).layer.storage
    other = jax.tree.map(lambda array: array + 1, storage.read())
    arrays = {key: Leaf.of(array) for key, array in storage.replaced(other).items()}
    jax.tree.map(np.testing.assert_allclose, storage._replace(arrays=arrays).read(), other)


@pytest.mark.parametrize("name", ["attention", "transformer"])
def test_the_truth_answers_as_the_black_box_does_at_many_digits(name):
    target = open_target(f"demo:{name}", transformer=name == "transformer")
    X = np.random.default_rng(0).normal(size=(2, 3, target.layer.width))
    answers = jx.Oracle.of(target.black_box(digits=40))(X)
    assert abs(target.truth(40)(X) - answers).max() < 1e-35


def test_a_vit_has_the_head_size_that_its_config_gives(tmp_path):
    model = written("vit", np.random.default_rng(0), (1, 8, 2, 2, 8))
    model.config["head_dim"] = 8
    assert_exact(model, model.save(tmp_path / "M"), 0, {})


def test_cross_attention_is_listed_and_refused(tmp_path):
    model = written("bert", np.random.default_rng(0), (1, 4, 2, 2, 2))
    model.arrays |= {n.replace("attention", "crossattention"): a for n, a in model.arrays.items()}
    layers = catalogue(open_checkpoint(model.save(tmp_path / "M"))).layers
    assert [layer.obstacle for layer in layers] == [None, CROSS_ATTENTION]


def test_the_arrays_of_an_unknown_layout_are_named(tmp_path):
    model = written("equinox", np.random.default_rng(0), (1, 5, 3, 3, 2))
    model.arrays = {f"mix.{n}": a for n, a in torch("wq wk wv wo")(model.layers[0]).items()}
    folder = model.save(tmp_path / "M")
    with pytest.raises(CheckpointError, match=r"--assume query=wq\.weight:Hk,d"):
        open_target(folder)
    assume = {part: f"w{part[0]}.weight:Hk,d" for part in ("query", "key", "value")}
    assume |= {"out": "wo.weight:o,Hk", "heads": 3}
    assert_exact(model, folder, 0, assume)


@pytest.mark.parametrize(
    ("name", "flag", "words"),
    [
        ("haiku", "heads", "KEY=VALUE"),
        ("haiku", "head=2", "choose from heads"),
        ("haiku", "heads=two", "positive whole number"),
        ("haiku", "heads=3", "do not divide"),
        ("haiku", "layout=theano", "choose from"),
        ("haiku", "query=wq", "query, key, value and out"),
        ("haiku", "qkv=all:Hk,d,out=back:o,Hk", "qkv must be an array's name and its axes"),
        ("flax", "heads=4", "records 2 heads"),
        ("llama", "rotary=7", "fixes its scale"),
    ],
)
def test_an_assumption_that_cannot_hold_is_refused(name, flag, words, tmp_path):
    folder = written(name, np.random.default_rng(0), (1, 8, 2, 2, 4)).save(tmp_path / "M")
    with pytest.raises(CheckpointError, match=words):
        open_target(folder, assume=from_flags([flag]))
