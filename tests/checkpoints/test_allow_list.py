"""Each config option and array is read, is known to have no effect, or stops the reading."""

import dataclasses
import json
import re
import sys

import numpy as np
import pytest
from flax import serialization

from checkpoints import writers
from checkpoints.writers import written
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.stacks import stack_of
from jax_extract.checkpoints.running.target import open_target

WIDTH = 8
X = np.random.default_rng(0).normal(size=(2, 5, WIDTH))
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
STABLELM = {"model_type": "stablelm", "partial_rotary_factor": 1}
TIMM = {"model_args": {"num_heads": 2}}
LLAMA_NORMS = "input_layernorm post_attention_layernorm"
LLAMA_MLP = "mlp.up_proj mlp.gate_proj mlp.down_proj"


@pytest.fixture(autouse=True)
def ample_memory(monkeypatch):
    """Asking the system for its limit takes longer than reading any of these arrays."""
    monkeypatch.setattr("jax_extract.common.memory.limit", lambda: 2**32)


def small(name, layers=2, **config):
    """Return a model with two heads of size 4, and with biases if its layout can have any."""
    drawn = (written(name, np.random.default_rng(k), (layers, WIDTH, 2, 2, 4)) for k in range(9))
    model = next(each for each in drawn if each.layers[0].biased == each.writer.biases)
    model.config |= config
    return model


def with_blocks(model, norms, mlp):
    """Give each layer norms and an MLP. Square matrices fit either way round."""
    rng = np.random.default_rng(0)
    for prefix in model.prefixes:
        block = prefix.rsplit(".", 2)[0]
        model.arrays |= {f"{block}.{n}.weight": rng.normal(size=WIDTH) for n in norms.split()}
        model.arrays |= {
            f"{block}.{n}.weight": rng.normal(size=(WIDTH, WIDTH)) for n in mlp.split()
        }
    return model


def whole(name="llama", layers=2, **config):
    model = with_blocks(small(name, layers, **config), LLAMA_NORMS, LLAMA_MLP)
    model.arrays["norm.weight"] = np.ones(WIDTH)
    return model


def assert_exact(model, folder, assume=None, layer=1):
    truth = open_target(folder, layer=layer, readout="all", assume=assume).truth()
    np.testing.assert_allclose(truth(X), model.answers(layer, X), atol=1e-10, rtol=0)


def refusal(folder, layer=1, **options):
    with pytest.raises(CheckpointError) as caught:
        open_target(folder, layer=layer, **options)
    return str(caught.value).replace(str(folder), "")


def advice_in(message):
    return dict(re.findall(r"--assume (\w+)=([\w,.]*\w)", message))


def stack(folder, scope="model", **assume):
    layer = None if scope == "model" else 0
    return stack_of(open_checkpoint(folder, assume=assume), layer, scope)


def listed(folder, layer=1):
    return catalogue(open_checkpoint(folder)).choose(layer)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"novel": False, "also_novel": None}),
        ("llama", {"rope_parameters": {"rope_type": "default", "novel": 1}}),
        ("llama", {"architectures": ["LlamaBidirectionalModel"], "sliding_window": 2}),
        ("llama", {"auto_map": {"AutoModel": "modeling_llama.LlamaModel"}}),
        ("flax", {"model": {"blocks": [{"novel": 0}]}, "learning_rate": 0.1}),
        ("flax", {"temperature": 2}),
        ("timm", {"architecture": "vit_tiny_patch16_224", "model_args": {"novel": 1}}),
        ("bert", {"model_type": "unheard_of", "novel": 1}),
        ("bert", {"model_type": None}),
    ],
)
def test_an_unknown_option_stops_the_reading_with_advice_that_works(name, config, tmp_path):
    model = small(name, **config)
    folder = model.save(tmp_path / "M")
    advice = advice_in(refusal(folder, assume=model.assume))
    assert all(option in json.dumps(config) for option in advice["ignore"].split(","))
    assert_exact(model, folder, model.assume | advice)


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("llama", {"rope_theta": None}, "rope_theta as a positive number"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, "rope_theta as a positive number"),
        ("llama", {"model_type": "qwen3"}, "numbers at q_norm.weight"),
        ("llama", {"model_type": "gpt_oss"}, "numbers at sinks"),
        ("llama", {"model_type": "olmo3"}, "normalises queries and keys"),
        ("llama", {"model_type": "granite", "attention_multiplier": 0.1}, "scales its scores"),
        ("gpt2", {"model_type": "bert"}, "not named as those of the model_type 'bert'"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("llama", {"num_key_value_heads": 1}, "num_key_value_heads as 1"),
        ("llama", {"head_dim": 2}, "head_dim"),
        ("llama", {"num_hidden_layers": 1}, "never runs this layer"),
        ("mistral", {"is_causal": False}, "is_causal"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ("olmo", {"clip_qkv": 8}, "clips"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "changes with the input's length"),
        ("falcon", {"new_decoder_architecture": False}, "multi_query"),
        ("nanogpt", {"architectures": ["CodeGenModel"]}, "CodeGenModel"),
        ("timm", {"architecture": "vit_base_patch16_rope_224"}, "rotary"),
        ("timm", {"architecture": "vit_small_patch16_dinov3"}, "rotary"),
        ("haiku", {"use_bias": False}, "turns use_bias off"),
        ("haiku", {"sliding_window": 3}, "Give --assume window="),
        ("haiku", {"rope_parameters": {"rope_theta": 7}}, "changes rotary positions"),
        ("llama", {"model_type": "novel"}, "ignore=model_type --assume rotary=BASE"),
        ("llama", {"rope_theta": float("nan")}, "rope_theta as a positive number"),
        ("llama", {"rope_theta": 10**400}, "rope_theta as a positive number"),
        ("llama", {"rope_theta": "big"}, "rope_theta as a positive number"),
        ("llama", {"rope_scaling": 3}, "rope_scaling as an object"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor as a positive number"),
        ("llama", {"rope_scaling": YARN, "rope_theta": 1}, "give YaRN a rope_theta over 1"),
        ("llama", {"partial_rotary_factor": 0.5}, "its own library does not support"),
        ("llama", {"attention_bias": "false"}, "attention_bias as true or false"),
        ("gpt_neox", {"rotary_pct": 0.75}, "turns 3 of"),
        ("qwen2", {"layer_types": ["full_attention"]}, "for layer 1"),
        ("falcon", {"num_ln_in_parallel_attn": 3}, "num_ln_in_parallel_attn as null"),
        ("bert", {"num_attention_heads": 3}, "do not divide"),
        ("clip", {"model_type": "clip"}, "neither the text_model nor the vision_model"),
        ("t5", {"relative_attention_max_distance": 2}, "no table"),
        ("t5", {"relative_attention_max_distance": 10**8}, "beyond the limit"),
        ("t5", {"relative_attention_num_buckets": 8}, "as 32, the length of its table"),
    ],
)
def test_each_refusal_gives_the_true_reason(name, config, words, tmp_path):
    model = small(name, **config)
    assert words in refusal(model.save(tmp_path / "M"), assume=model.assume)


@pytest.mark.parametrize(
    ("removed", "added", "words"),
    [
        ([], ["weight_scale_inv"], "quantised"),
        (["weight"], ["qweight", "scales"], "quantised"),
        (["weight"], ["weight_orig", "weight_mask"], "pruning masks"),
        (["weight"], ["weight_g", "weight_v"], "weight_norm"),
        ([], ["novel"], "ignore=novel"),
    ],
)
def test_weights_in_another_form_are_named_for_it(removed, added, words, tmp_path):
    model = small("llama")
    at = "layers.1.self_attn.k_proj"
    model.arrays |= {f"{at}.{name}": model.arrays[f"{at}.weight"] for name in added}
    for name in removed:
        del model.arrays[f"{at}.{name}"]
    assert words in refusal(model.save(tmp_path / "M"))


def test_a_temperature_saved_as_a_scalar_is_refused(tmp_path):
    arrays = small("flax", layers=1).arrays
    prefix = next(iter(arrays)).rsplit("/", 2)[0]
    tree = arrays | {f"{prefix}/temperature": np.float32(2)}
    (tmp_path / "M").write_bytes(serialization.msgpack_serialize(tree))
    assert "ignore=temperature" in refusal(tmp_path / "M", layer=0)


def test_a_broken_config_is_not_passed_over(tmp_path):
    model = small("keras")
    folder = model.save(tmp_path / "M")
    (folder / "config.json").write_text('{"softcap": 30,')
    assert_exact(model, folder, advice_in(refusal(folder)))


def test_flaxs_gemma_example_names_its_arrays_kernel(tmp_path):
    model = small("gemma")
    model.arrays = {name.replace("/w", "/kernel"): each for name, each in model.arrays.items()}
    assert_exact(model, model.save(tmp_path / "M"), model.assume)


def test_a_vit_under_the_names_that_it_has_in_memory(tmp_path):
    model = small("opt", model_type="vit")
    with_blocks(model, "layernorm_before layernorm_after", "mlp.fc1 mlp.fc2")
    model.arrays = {name.replace("out_proj", "o_proj"): a for name, a in model.arrays.items()}
    folder = model.save(tmp_path / "M")
    assert_exact(model, folder)
    up = model.arrays["decoder.layers.0.mlp.fc1.weight"]
    np.testing.assert_array_equal(stack(folder, "block").params["up_0"]["kernel"], up.T)


def test_the_order_in_an_unknown_models_fused_matrix_is_asked_for(tmp_path):
    model = small("gpt_neox")
    model.config = {"model_type": "unheard_of", "n_head": 2}
    folder = model.save(tmp_path / "M")
    assume = {"ignore": "model_type", "rotary": 0}
    assert "--assume qkv=query_key_value.weight:H3k,d" in refusal(folder, assume=assume)
    model.writer = dataclasses.replace(model.writer, rotary=0)
    named = {"qkv": "query_key_value.weight:H3k,d", "out": "dense.weight:o,Hk"}
    assert_exact(model, folder, assume | named)


def test_a_class_stands_for_its_model_type(tmp_path):
    model = small("gpt_bigcode", architectures=["GPTBigCodeForCausalLM"])
    del model.config["model_type"]
    assert_exact(model, model.save(tmp_path / "M"))


def test_biases_that_the_config_switches_off_are_left_out(tmp_path):
    model = small("llama", attention_bias=False)
    off = model.save(tmp_path / "off")
    del model.config["attention_bias"]
    silent = model.save(tmp_path / "silent")
    for array in (model.layers[1].Q[-1], model.layers[1].K[-1], model.layers[1].V[-1]):
        array[:] = 0
    model.layers[1].offset = np.zeros(WIDTH)
    assert_exact(model, off)
    assert "set attention_bias" in refusal(silent)
    assert_exact(model, silent, advice_in(refusal(silent)))


def test_of_two_spellings_the_librarys_own_wins(tmp_path):
    model = small("gpt_neox", rope_theta=7.0)
    assert_exact(model, model.save(tmp_path / "both"))
    del model.config["rotary_emb_base"]
    assert "4 and 5 read differently" in refusal(model.save(tmp_path / "one"))
    model = small("gpt2", n_head=4)
    assert_exact(model, model.save(tmp_path / "heads"))


def test_the_first_context_at_the_top_overrides_the_sections(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    model = small("llama", rope_parameters=rope | {"original_max_position_embeddings": 4096})
    assert_exact(model, model.save(tmp_path / "long"))
    model.config["original_max_position_embeddings"] = 2
    slowed = np.array([1, writers.BASE**-0.5]) / 8
    np.testing.assert_allclose(listed(model.save(tmp_path / "short")).angles, slowed)


def test_yarn_slows_the_slow_pairs_and_sharpens_only_those_that_turn(tmp_path):
    layer = listed(small("llama", rope_scaling=YARN | {"beta_slow": 2}).save(tmp_path / "all"))
    np.testing.assert_allclose(layer.angles, [1, writers.BASE**-0.5 / 4])
    layer = listed(small("phi", rope_scaling=YARN).save(tmp_path / "half"))
    np.testing.assert_allclose(layer.storage.factor, np.repeat([(1 + np.log(4) / 10) ** 2, 1], 2))


@pytest.mark.parametrize(
    ("options", "amplitude"),
    [
        ({"attention_factor": 1.5}, 1.5),
        ({"mscale": 2, "mscale_all_dim": 1}, (1 + np.log(4) / 5) / (1 + np.log(4) / 10)),
        ({"factor": None}, 1 + np.log(128 / 64) / 10),
    ],
)
def test_the_other_ways_to_give_yarns_amplitude(options, amplitude, tmp_path):
    model = small("llama", rope_scaling=YARN | options, max_position_embeddings=128)
    np.testing.assert_allclose(listed(model.save(tmp_path / "M")).storage.factor, amplitude**2)


def test_falcons_alibi_is_divided_as_its_scores_are(tmp_path):
    model = small("falcon", alibi=True)
    model.writer = dataclasses.replace(model.writer, rotary=0)
    model.table = -np.arange(5)[:, None] * np.array([2**-4, 2**-8]) / 4**0.5
    assert_exact(model, model.save(tmp_path / "M"))
    model = written("falcon", np.random.default_rng(0), (2, 24, 12, 12, 2))
    model.config["alibi"] = True
    folder = model.save(tmp_path / "rounded")
    assert open_target(folder, layer=1, assume=advice_in(refusal(folder))).layer.alibi == 2**-0.5


def test_gptj_turns_neighbouring_dimensions(tmp_path):
    model = written("opt", np.random.default_rng(0), (2, 16, 2, 2, 8))
    model.arrays = {name: each for name, each in model.arrays.items() if "bias" not in name}
    model.config |= {"model_type": "gptj", "rotary_dim": 4}
    rotary = open_target(model.save(tmp_path / "M"), layer=1).sublayer()[0].rotary
    np.testing.assert_allclose(rotary.angles, [1, 0.01])
    assert rotary.interleaved


def test_a_whole_model_has_the_layers_and_the_mask_of_its_config(tmp_path):
    found = stack(whole(layers=3, num_hidden_layers=2, is_causal=False).save(tmp_path / "M"))
    assert (found.stack.layers, found.stack.attention.causal) == (2, False)


def test_a_mask_on_which_the_librarys_kernels_disagree_is_refused(tmp_path):
    model = whole("qwen2", **STABLELM, is_causal=False)
    folder = model.save(tmp_path / "M")
    assert_exact(model, folder)
    with pytest.raises(CheckpointError, match="is_causal is false"):
        stack(folder)


def test_smollm3_leaves_some_layers_without_rotary_positions(tmp_path):
    found = stack(whole(model_type="smollm3", no_rope_layers=[0, 1]).save(tmp_path / "M"))
    assert found.stack.unturned == (0,)
    assert [found.stack.attention_at(k).rotary is None for k in (0, 1)] == [True, False]
    assert found.truth().heads == 4


def test_windows_in_only_some_layers_are_the_reason_given(tmp_path):
    config = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    folder = whole("qwen2", **config).save(tmp_path / "M")
    assert [listed(folder, k).window for k in (0, 1)] == [None, 3]
    with pytest.raises(CheckpointError, match="only some of its layers have a sliding window"):
        stack(folder)


def timm(folder, architecture, **config):
    model = small("timm", architecture=architecture, model_args={"num_heads": 2} | config)
    return with_blocks(model, "norm1 norm2", "mlp.fc1 mlp.fc2").save(folder)


def test_timms_architecture_gives_the_block(tmp_path):
    found = stack(timm(tmp_path / "Q", "vit_base_patch16_clip_quickgelu_224"), "block").stack
    assert (found.activation, found.attention.epsilon) == ("quick_gelu", 1e-5)
    found = stack(timm(tmp_path / "A", "vit_base_patch16_224", act_layer="relu"), "block").stack
    assert (found.activation, found.attention.epsilon) == ("relu", 1e-6)
    after = timm(tmp_path / "P", "vit_base_patch16_rpn_224")
    assert "norms come after" in refusal(after, scope="normed")


def test_nanogpts_activation_is_asked_for(tmp_path):
    model = small("gpt_bigcode")
    model.config = {"n_head": 2, "layer_norm_eps": 0.5}
    folder = with_blocks(model, "ln_1 ln_2", "mlp.c_fc mlp.c_proj").save(tmp_path / "M")
    with pytest.raises(CheckpointError, match="--assume activation=gelu"):
        stack(folder, "block", layout="nanogpt")
    found = stack(folder, "block", layout="nanogpt", activation="gelu").stack
    assert (found.activation, found.attention.epsilon) == ("gelu", 0.5)


def test_an_option_about_the_norms_stops_only_the_scopes_that_hold_them(tmp_path):
    model = with_blocks(small("equinox", norm_first=False), "norm1", "")
    folder = model.save(tmp_path / "M")
    assert_exact(model, folder, model.assume)
    assert "ignore=norm_first" in refusal(folder, scope="normed", assume=model.assume)


@pytest.mark.parametrize(
    ("name", "config", "norms", "mlp"),
    [
        ("falcon", {}, "ln_attn ln_mlp", "mlp.dense_h_to_4h mlp.dense_4h_to_h"),
        ("qwen2", STABLELM | {"use_parallel_residual": True}, "input_layernorm", LLAMA_MLP),
    ],
)
def test_a_parallel_block_has_the_norms_that_its_config_chooses(name, config, norms, mlp, tmp_path):
    model = with_blocks(small(name, **config), norms, mlp)
    found = stack(model.save(tmp_path / "M"), "block")
    gain = model.arrays[f"{model.prefixes[0].rsplit('.', 2)[0]}.{norms.split()[-1]}.weight"]
    np.testing.assert_array_equal(found.params["norm_0"]["scale"], gain)
    assert found.stack.parallel


def test_phi3s_one_matrix_holds_the_gate_and_then_the_other_half(tmp_path):
    model = with_blocks(small("phi3"), LLAMA_NORMS, "mlp.down_proj")
    fused = np.random.default_rng(0).normal(size=(2 * WIDTH, WIDTH))
    model.arrays["layers.0.mlp.gate_up_proj.weight"] = fused
    params = stack(model.save(tmp_path / "M"), "block").params
    halves = [params[name]["kernel"] for name in ("gate_0", "up_0")]
    np.testing.assert_array_equal(np.hstack(halves), fused.T)


def test_dinov2s_gains_multiply_the_outputs_of_the_attention_and_the_mlp(tmp_path):
    model = with_blocks(small("dinov2"), "norm1 norm2 layer_scale1 layer_scale2", "mlp.fc1 mlp.fc2")
    params = stack(model.save(tmp_path / "M"), "block").params
    first, second = (model.arrays[f"layer.0.layer_scale{k}.weight"] for k in (1, 2))
    down = model.arrays["layer.0.mlp.fc2.weight"].T
    np.testing.assert_allclose(params["attention_0"]["out"]["kernel"], model.layers[0].out * first)
    np.testing.assert_allclose(params["down_0"]["kernel"], down * second)


@pytest.mark.parametrize(
    ("name", "config", "scope", "words"),
    [
        ("bert", {}, "block", "post-norm model"),
        ("opt", {"do_layer_norm_before": False}, "block", "do_layer_norm_before is false"),
        ("opt", {}, "model", "one block at a time"),
        ("dinov2", {"use_swiglu_ffn": True}, "block", "SwiGLU"),
        ("timm", TIMM | {"architecture": "vit_giant_patch14_dinov2.lvd142m"}, "block", "SwiGLU"),
        ("falcon", {"parallel_attn": False}, "block", "cannot run its blocks"),
        ("olmo", {}, "block", "where its model's norm has none"),
        ("hub gemma", {"use_bidirectional_attention": True}, "model", "kernels disagree"),
    ],
)
def test_a_scope_that_a_config_rules_out_is_refused(name, config, scope, words, tmp_path):
    model = with_blocks(small(name, **config), LLAMA_NORMS, LLAMA_MLP)
    with pytest.raises(CheckpointError, match=words):
        stack(model.save(tmp_path / "M"), scope)


def test_opts_norm_may_have_no_gain(tmp_path):
    folder = small("opt", layer_norm_elementwise_affine=False).save(tmp_path / "M")
    norm = open_target(folder, layer=0, scope="normed").norm
    np.testing.assert_array_equal(norm.params["scale"], np.ones(WIDTH))


@pytest.mark.parametrize(
    "towers",
    [
        {"text_config": {"num_attention_heads": 2}},
        {"text_config": {"hidden_size": 3}, "text_config_dict": {"num_attention_heads": 2}},
    ],
)
def test_each_tower_of_clip_has_its_own_options(towers, tmp_path):
    model = small("clip")
    model.arrays = {f"text_model.{name}": array for name, array in model.arrays.items()}
    model.config = {"model_type": "clip", "vision_config": {"novel": 1}} | towers
    assert_exact(model, model.save(tmp_path / "M"))


@pytest.mark.parametrize("declared", [{"model_type": "whisper"}, {}])
def test_a_decoder_has_its_own_number_of_heads(declared, tmp_path):
    model = small("opt")
    model.config = {"encoder_attention_heads": 4, "decoder_attention_heads": 2} | declared
    assert_exact(model, model.save(tmp_path / "M"))


def test_published_code_that_the_library_has_taken_in_is_set_aside(tmp_path):
    model = small("phi", auto_map={"AutoModel": "microsoft/phi-2--modeling_phi.PhiModel"})
    folder = model.save(tmp_path / "M")
    assert_exact(model, folder)
    assert "without the code that auto_map names" in listed(folder).assumption


def test_a_keras_config_gives_the_options_of_its_attention_and_its_norms(tmp_path):
    def layer(kind, **options):
        return {"module": "keras.layers", "class_name": kind, "config": {"trainable": 1} | options}

    model = small("keras", layers=1)
    model.arrays["norm/gamma"] = np.ones(WIDTH)
    layers = [layer("Dense", units=3), layer("LayerNormalization", epsilon=0.25)]
    model.config = {"class_name": "Functional", "config": {"layers": layers}}
    assert open_target(model.save(tmp_path / "M"), scope="normed").norm.epsilon == 0.25
    layers.append(layer("LayerNormalization", epsilon=0.5))
    assert "several ε" in refusal(model.save(tmp_path / "two"), layer=0, scope="normed")
    layers.append(layer("MultiHeadAttention", num_heads=2, use_gate=True))
    assert "gates its heads" in refusal(model.save(tmp_path / "gated"), layer=0)


def test_two_activations_in_one_config_are_refused(tmp_path):
    model = small("timm", n_head=2, text={"act_layer": "relu"}, image={"act_layer": "gelu"})
    folder = with_blocks(model, "norm1 norm2", "mlp.fc1 mlp.fc2").save(tmp_path / "M")
    with pytest.raises(CheckpointError, match="both gelu and relu"):
        stack(folder, "block")


@pytest.mark.parametrize(
    ("name", "added", "scope", "words"),
    [
        ("gemma", "transformer/layer_1/post_attn_norm/scale", "attention", "like Gemma 2's"),
        ("torch", "layers.1.norm1.weight", "normed", "unless norm_first is set"),
        ("equinox", "alibi.slopes", "attention", "ignore=alibi"),
        ("equinox", "lora.mha.1.query_proj.A", "attention", "could not be merged"),
    ],
)
def test_an_array_outside_a_layer_may_stop_it(name, added, scope, words, tmp_path):
    model = small(name)
    model.arrays[added] = np.ones(WIDTH)
    assert words in refusal(model.save(tmp_path / "M"), scope=scope, assume=model.assume)


def test_t5s_names_are_not_read_without_its_config(tmp_path):
    model = small("t5")
    model.config = {"num_heads": 2}
    assert "needs T5's config" in refusal(model.save(tmp_path / "M"))


def test_stock_flax_under_maxtexts_names_is_asked_about(tmp_path):
    model = written("maxtext", np.random.default_rng(0), (2, WIDTH, 3, 3, 4))
    model.arrays = {name.removeprefix("params/"): each for name, each in model.arrays.items()}
    folder = model.save(tmp_path / "M")
    assert "both stock Flax and maxtext" in refusal(folder, assume=model.assume)
    assert_exact(model, folder, model.assume | {"layout": "maxtext"})


def test_listing_layers_takes_linear_work(tmp_path):
    def calls(layers):
        model = whole(layers=layers)
        checkpoint = open_checkpoint(model.save(tmp_path / str(layers)))
        events = []

        def count(frame, event, argument):
            events.append(event)
            return count

        before = sys.gettrace()
        sys.settrace(count)
        try:
            assert len(catalogue(checkpoint).layers) == layers
        finally:
            sys.settrace(before)
        return len(events)

    # Equal steps in the number of layers add equal numbers of executed lines.
    _, few, more, most = (calls(layers) for layers in (1, 4, 8, 12))
    assert most - more < 1.01 * (more - few)
