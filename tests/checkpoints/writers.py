"""Attention layers as each code base saves them, written with no help from the reader's records."""

import dataclasses
import json

import numpy as np
import safetensors.numpy

BASE, BUCKETS = 50.0, 32


@dataclasses.dataclass
class Drawn:
    """Q [d, H, k], K and V [d, G, k], and O [H, k, d]. The inputs' biases are a last row."""

    Q: np.ndarray
    K: np.ndarray
    V: np.ndarray
    out: np.ndarray
    offset: np.ndarray
    biased: bool


@dataclasses.dataclass(frozen=True)
class Writer:
    """`arrays` maps a layer to its arrays by name, and `prefix` has {} for the layer's number.

    A `fused` layout has a key for every head. `rotary` is the share of a head that turns.
    `table` names the bias by distance, and `scan` is the axis on which layers may be stacked.
    `options` go into the config, as does the `bias_option`, which says whether there are biases.
    """

    prefix: str
    arrays: object
    needs_heads: bool = False
    fused: bool = False
    biases: bool = True
    unscaled: bool = False
    rotary: float = 0
    table: str | None = None
    scan: int | None = None
    model_type: str | None = None
    options: dict = dataclasses.field(default_factory=dict)
    bias_option: str | None = None


def flat(kernel):
    return kernel.reshape(len(kernel), -1)


def projections(names, kernel="kernel", bias="bias", form="flax", fuse=lambda *parts: parts):
    """`form` is flax for head axes, flat for [in, out], and torch for [out, in]."""

    def arrays(layer):
        *inputs, last = names.split()
        found = {}
        for name, both in zip(inputs, fuse(layer.Q, layer.K, layer.V), strict=True):
            both = both if form == "flax" else flat(both)
            found[name + kernel] = both[:-1].T if form == "torch" else both[:-1]
            found[name + bias] = both[-1]
        out = layer.out if form == "flax" else layer.out.reshape(-1, len(layer.offset))
        found |= {last + kernel: out.T if form == "torch" else out, last + bias: layer.offset}
        return {name: a for name, a in found.items() if layer.biased or name.endswith(kernel)}

    return arrays


def flax(names, **options):
    return projections(names, "/kernel", "/bias", **options)


def torch(names, form="torch", **options):
    return projections(names, ".weight", ".bias", form, **options)


def by_part(*parts):
    return [np.stack(parts, axis=1)]


def by_head(*parts):
    return [np.stack(parts, axis=2)]


def in_a_row(*parts):
    return [np.concatenate(parts, axis=1)]


def by_group(Q, K, V):
    groups = Q.reshape(len(Q), K.shape[1], -1, Q.shape[2])
    return [np.concatenate([groups, K[:, :, None], V[:, :, None]], axis=2)]


def gemma(layer):
    Q, K, V = (each[:-1].swapaxes(0, 1) for each in (layer.Q, layer.K, layer.V))
    inputs = {"q_einsum/w": Q, "kv_einsum/w": np.stack([K, V])}
    inputs = {"qkv_einsum/w": np.stack([Q, K, V])} if len(Q) == len(K) else inputs
    return inputs | {"attn_vec_einsum/w": layer.out}


def pytorch(layer):
    found = torch("in_proj out_proj", fuse=by_part)(layer)
    return {name.replace("in_proj.", "in_proj_"): array for name, array in found.items()}


def lens(layer):
    found = {"W_O": layer.out, "b_O": layer.offset, "mask": np.tri(5), "IGNORE": np.array(-1e5)}
    for name, both in zip("QKV", (layer.Q, layer.K, layer.V), strict=True):
        found |= {f"W_{name}": both[:-1].swapaxes(0, 1), f"b_{name}": both[-1]}
    return found


def hub(model_type, prefix, names, fuse=None, form="torch", **options):
    arrays = torch(names, form, **({"fuse": fuse} if fuse else {}))
    return Writer(prefix, arrays, model_type=model_type, **{"fused": True} | options)


STOCK, LLAMA = "query key value out", "q_proj k_proj v_proj o_proj"
BART = "q_proj k_proj v_proj out_proj"
VIT = "attention.query attention.key attention.value output.dense"
MAXTEXT = {"biases": False, "unscaled": True, "rotary": 1, "scan": 1}
T5X = {"biases": False, "unscaled": True, "table": "target/decoder/relpos_bias/rel_embedding"}
FLAT = {"needs_heads": True, "fused": True}
GROUPED = {"fused": False, "rotary": 1}
DECODER = "layers{}.self_attn."
BIAS_OPTIONS = {"llama": "attention_bias", "olmo": "attention_bias", "starcoder2": "use_bias"}

WRITERS = {
    "flax": Writer("params/block{}/attn/", flax(STOCK), scan=0),
    "nanodo": Writer("blocks{}/CausalAttn_0/", flax("query key value attn_out_proj"), scan=0),
    "keras": Writer("mha{}/", flax("query key value attention_output")),
    "keras h5": Writer(
        "layers/mha{}/", projections("query key value output", "_dense/vars/0", "_dense/vars/1")
    ),
    "maxtext": Writer("params/params/decoder/layers{}/self_attention/", flax(STOCK), **MAXTEXT),
    "maxtext fused": Writer(
        "params/params/decoder/layers{}/self_attention/",
        flax("qkv_proj out", fuse=in_a_row),
        **MAXTEXT,
    ),
    "t5x": Writer("target/decoder/layers{}/self_attention/", flax(STOCK, form="flat"), **T5X),
    "t5x scanned": Writer("target/decoder/layers{}/self_attention/", flax(STOCK), scan=1, **T5X),
    "gemma": Writer("transformer/layer{}/attn/", gemma, biases=False, rotary=1),
    "haiku": Writer("mha{}/", projections("query key value linear", "/w", "/b", "flat"), **FLAT),
    "equinox": Writer("mha{}.", torch("query_proj key_proj value_proj output_proj"), **FLAT),
    "nanogpt": Writer("h{}/attn/", flax("c_attn c_proj", form="flat", fuse=by_part), **FLAT),
    "uva": Writer("layers{}/attn/", flax("qkv_proj o_proj", form="flat", fuse=by_head), **FLAT),
    "torch": Writer("layers{}.self_attn.", pytorch, **FLAT),
    "timm": Writer("blocks{}.attn.", torch("qkv proj", fuse=by_part), **FLAT),
    "transformer_lens": Writer("blocks{}.attn.", lens, fused=True),
    "bert": hub("bert", "layer{}.attention.", "self.query self.key self.value output.dense"),
    "distilbert": hub("distilbert", "layer{}.attention.", "q_lin k_lin v_lin out_lin"),
    "vit": hub("vit", "layer{}.attention.", VIT),
    "dinov2": hub("dinov2", "layer{}.attention.", VIT),
    "clip": hub("clip_text_model", "layers{}.self_attn.", BART),
    "opt": hub("opt", "decoder.layers{}.self_attn.", BART),
    "whisper": hub("whisper", "encoder.layers{}.self_attn.", BART),
    "gpt2": hub("gpt2", "h{}.attn.", "c_attn c_proj", by_part, "flat"),
    "gpt_bigcode": hub(
        "gpt_bigcode", "h{}.attn.", "c_attn c_proj", by_head, options={"multi_query": False}
    ),
    "gpt_neox": hub(
        "gpt_neox",
        "layers{}.attention.",
        "query_key_value dense",
        by_head,
        rotary=0.5,
        options={"rotary_pct": 0.5, "rotary_emb_base": BASE},
    ),
    "falcon": hub(
        "falcon",
        "h{}.self_attention.",
        "query_key_value dense",
        by_group,
        options={"new_decoder_architecture": True},
        bias_option="bias",
        **GROUPED,
    ),
    **{
        name: hub(name, DECODER, LLAMA, bias_option=option, **GROUPED)
        for name, option in BIAS_OPTIONS.items()
    },
    **{name: hub(name, DECODER, LLAMA, biases=False, **GROUPED) for name in ("mistral", "qwen2")},
    "hub gemma": hub("gemma", DECODER, LLAMA, bias_option="attention_bias", **GROUPED),
    "phi": hub("phi", DECODER, "q_proj k_proj v_proj dense", fused=False, rotary=0.5),
    "phi3": hub("phi3", DECODER, "qkv_proj o_proj", in_a_row, biases=False, **GROUPED),
    "mpnet": hub(
        "mpnet",
        "encoder.layer{}.attention.attn.",
        "q k v o",
        table="encoder.relative_attention_bias.weight",
    ),
    "t5": hub(
        "t5",
        "decoder.block{}.layer.0.SelfAttention.",
        "q k v o",
        biases=False,
        unscaled=True,
        table="decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
    ),
}


@dataclasses.dataclass
class Written:
    """A model on its way to a folder. `assume` is all that its files will not record."""

    writer: Writer
    layers: list[Drawn]
    table: np.ndarray | None
    prefixes: list[str]
    arrays: dict
    config: dict
    assume: dict

    def save(self, folder):
        folder.mkdir()
        arrays = {name: np.array(array, order="C") for name, array in self.arrays.items()}
        safetensors.numpy.save_file(arrays, folder / "model.safetensors")
        if self.config:
            (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def answers(self, index, X):
        """At the last token, for sequences so short that each distance has its own bucket."""
        layer, length = self.layers[index], X.shape[1]
        heads, size, _ = layer.out.shape
        q, k, v = (
            (np.tensordot(X, W[:-1], 1) + W[-1]).repeat(heads // W.shape[1], axis=2)
            for W in (layer.Q, layer.K, layer.V)
        )
        if half := int(size * self.writer.rotary) // 2:
            turn = np.exp(1j * np.arange(length)[:, None, None] * BASE ** (-np.arange(half) / half))
            for each in (q, k):
                pairs = (each[..., :half] + 1j * each[..., half : 2 * half]) * turn
                each[..., : 2 * half] = np.concatenate([pairs.real, pairs.imag], axis=-1)
        scores = np.einsum("bnhk,bhk->bnh", k, q[:, -1]) / (
            1 if self.writer.unscaled else size**0.5
        )
        weights = np.exp(scores + (0 if self.table is None else self.table[:length][::-1]))
        weights /= weights.sum(axis=1, keepdims=True)
        return np.einsum("bnh,bnhk,hko->bo", weights, v, layer.out) + layer.offset


def drawn(rng, width, heads, groups, size, biased):
    def normal(*shape):
        return rng.normal(size=shape) / width**0.5

    Q, K, V = (normal(width + 1, count, size) for count in (heads, groups, groups))
    Q[-1], K[-1], V[-1] = (each[-1] * biased for each in (Q, K, V))
    return Drawn(Q, K, V, normal(heads, size, width), normal(width) * biased, biased)


def written(name, rng, sizes=None):
    """`sizes` are the layers, width, heads, key heads and head size. By default many are equal."""
    writer = WRITERS[name]
    count, width, heads, size = map(
        int, rng.choice([2, 3, 4], 4) if rng.random() < 0.6 else [4] * 4
    )
    size = 4 if writer.rotary else size
    width = heads * size if writer.model_type or rng.random() < 0.3 else width
    groups = heads if writer.fused or rng.random() < 0.5 else 1
    count, width, heads, groups, size = sizes or (count, width, heads, groups, size)
    biased = writer.biases and (name == "transformer_lens" or rng.random() < 0.5)
    layers = [drawn(rng, width, heads, groups, size, biased) for _ in range(count)]

    each, assume, config = [writer.arrays(layer) for layer in layers], {}, {}
    if writer.scan is not None and ("scanned" in name or rng.random() < 0.5):
        prefixes, assume["scan_axis"] = [writer.prefix.format("")], writer.scan
        each = [{key: np.stack([e[key] for e in each], writer.scan) for key in each[0]}]
    else:
        joint = "." if writer.prefix.endswith(".") else "_"
        prefixes = [writer.prefix.format(f"{joint}{index}") for index in range(count)]
    arrays = {at + key: a for at, own in zip(prefixes, each, strict=True) for key, a in own.items()}
    table = rng.normal(size=(BUCKETS, heads)) if writer.table else None
    if writer.table:
        arrays[writer.table] = table if writer.model_type else table.T
    if writer.model_type:
        config = {"model_type": writer.model_type, "num_attention_heads": heads}
        config |= {"rope_theta": BASE} if writer.rotary else {}
        config |= writer.options
        config |= {writer.bias_option: bool(biased)} if writer.bias_option else {}
    elif writer.rotary:
        assume["rotary"] = BASE
    if (layout := name.split()[0]) in ("nanodo", "nanogpt", "t5x", "uva"):
        assume["layout"] = layout
    assume |= {"heads": heads} if writer.needs_heads else {}
    return Written(writer, layers, table, prefixes, arrays, config, assume)
