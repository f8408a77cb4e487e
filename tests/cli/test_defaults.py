"""Which tensors are rounded with no options, and along which axis."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracles import mx_round_trip, shard
from safetensors.numpy import load_file, save_file

QUANTIZE = ("quantize", "in.safetensors", "q.safetensors", "--to")
MATRIX = (64, 32)
WEIGHTS = {
    "model.layers.0.self_attn.q_proj.weight": MATRIX,
    "model.layers.0.self_attn.in_proj_weight": MATRIX,
    "model.layers.0.mlp.gate.weight": MATRIX,
    "model.layers.0.norm1.linear.weight": MATRIX,
    "model.layers.1.mlp.experts.0.up_proj.weight": MATRIX,
    "model.layers.2.mlp.experts.down_proj": (2, *MATRIX),
    "model.rnn.weight_ih_l0": MATRIX,
}
KEPT = {
    "model.embed_tokens.weight": MATRIX,
    "model.pos_embed": (1, 8, 32),
    "model.layers.0.self_attn.q_proj.bias": (64,),
    "model.layers.0.self_attn.q_proj.lora_A.default.weight": MATRIX,
    "model.layers.0.self_attn.q_norm.weight": MATRIX,
    "model.layers.0.self_attn.bias": (1, 1, 32, 32),
    "model.layers.0.mixer.A_log": MATRIX,
    "model.layers.1.mlp.gate.weight": MATRIX,
    "model.layers.2.mlp.router.weight": MATRIX,
    "model.layers.2.mlp.experts.down_proj_bias": MATRIX,
    "model.norm.weight": (32,),
    "model.bn.running_var": (4,),
    "model.gamma": (1, 32, 1, 1),
    "lm_head.weight": MATRIX,
    "fc.weight": MATRIX,
}


@pytest.fixture
def model(normal):
    tensors = {name: normal(*shape) for name, shape in (WEIGHTS | KEPT).items()}
    save_file(tensors, "in.safetensors")
    return tensors


def rounded(report):
    return {t["name"] for t in report["tensors"] if t.get("quantized", True)}


def round_trip(fpjit, tensors, spec="mxfp4"):
    save_file({name: x.copy() for name, x in tensors.items()}, "in.safetensors")
    report = fpjit.json(*QUANTIZE, spec)
    fpjit("dequantize", "q.safetensors", "out.safetensors")
    [swept] = fpjit.json("sweep", "in.safetensors", "--spec", spec)["candidates"]
    for key in ("bits_per_value", "rms_error"):
        assert swept[key] == pytest.approx(report["total"][key], rel=1e-6)
    return load_file("out.safetensors"), report["total"]["bits_per_value"]


def test_only_the_weights_of_layers_are_rounded(fpjit, model):
    found, _ = round_trip(fpjit, model)
    for name, x in model.items():
        assert_array_equal(found[name], mx_round_trip(x) if name in WEIGHTS else x, name)


@pytest.mark.parametrize(
    "words", [(*QUANTIZE, "mxfp4"), ("sweep", "in.safetensors", "--spec=mxfp4")]
)
def test_one_line_says_what_was_kept_and_a_user_can_name_more(fpjit, model, words):
    share = sum(model[name].size for name in KEPT) / sum(x.size for x in model.values())
    [line] = [line for line in fpjit(*words).stdout.splitlines() if "kept" in line]
    assert line.startswith(f"kept {len(KEPT)} tensors with {share:.1%} of the values: 2 embeddings")
    assert fpjit.json(*words)["kept"]["share"] == pytest.approx(share)
    assert rounded(fpjit.json(*words, "--also", "lm_*")) == {*WEIGHTS, "lm_head.weight"}
    assert rounded(fpjit.json(*words, "--also", "*")) == model.keys()
    assert rounded(fpjit.json(*words, "--tensors", "lm_*")) == {"lm_head.weight"}
    fpjit.fails(*words, "--also", "lm_haed*", saying="matches no tensor")


@pytest.mark.parametrize("index", [False, True])
def test_each_shard_alone_gets_the_choice_of_the_whole(fpjit, model, index):
    del model["model.layers.0.mlp.gate.weight"]  # Its layer's other shards might hold experts.
    shards = shard(model, index=index).glob("*.safetensors")
    reports = [fpjit.json("quantize", path, "q.safetensors", "--to=mxfp4") for path in shards]
    assert set().union(*map(rounded, reports)) == WEIGHTS.keys() & model.keys()


def test_a_lone_array_is_always_taken(fpjit, normal):
    x = normal(40)
    assert_array_equal(round_trip(fpjit, {"embed.bias": x})[0]["embed.bias"], mx_round_trip(x))


def test_a_file_with_nothing_to_round_is_a_failure(fpjit, normal):
    save_file({"q.lora_A.weight": normal(4, 32), "q.lora_B.weight": normal(32, 4)}, QUANTIZE[1])
    fpjit.fails(*QUANTIZE, "mxfp4", saying="2 of adapters. --also '*' rounds all")


def test_running_statistics_are_kept(fpjit, normal):
    variances = np.float32([40, 0.05, 3, 0.1])
    tensors = {"conv.weight": normal(4, 8, 3, 3), "bn.running_var": variances}
    assert_array_equal(round_trip(fpjit, tensors, "int8:block=row")[0]["bn.running_var"], variances)


@pytest.mark.parametrize(("spec", "bits"), [("mxfp4", 4.25), ("nf4", 4.5)])
@pytest.mark.parametrize("kernel", [(1, 1), (3, 3), (5,)])
def test_a_convolutions_blocks_run_over_inputs_and_kernel(fpjit, normal, kernel, spec, bits):
    w = normal(64, 64, *kernel)
    found, spent = round_trip(fpjit, {"l.weight": w, "l.bias": normal(64)}, spec)
    assert spent == bits
    if spec == "mxfp4":
        assert_array_equal(found["l.weight"], mx_round_trip(w.reshape(64, -1)).reshape(w.shape))
    fpjit("quantize", "q.safetensors", "r.safetensors", "--to", "f32")
    assert_array_equal(load_file("r.safetensors")["l.weight"], found["l.weight"], strict=True)


@pytest.mark.parametrize(
    ("shapes", "config"),
    [
        ({"h.0.attn.c_proj.weight": (64, 64), "ln_f.weight": (64,)}, {"model_type": "gpt2"}),
        ({"h.0.attn.c_proj.weight": (64, 64), "h.0.attn.c_attn.weight": (64, 192)}, None),
        ({"l.weight": (64, 8), "l.bias": (8,)}, None),
        ({"params/l/kernel": (64, 8), "params/l/bias": (8,)}, None),
        ({"params/l/kernel": (3, 3, 32, 8), "params/l/bias": (8,)}, None),
        ({"experts.gate_up_proj": (2, 64, 64), "experts.down_proj": (2, 32, 64)}, None),
    ],
)
def test_blocks_follow_the_inputs_of_a_transposed_layer(fpjit, normal, shapes, config):
    if config:
        Path("config.json").write_text(json.dumps(config))
    tensors = {name: normal(*shape) for name, shape in shapes.items()}
    found, _ = round_trip(fpjit, tensors)
    fpjit("sweep", "in.safetensors", "--spec=mxfp4", "--budget=5", "--plan=plan.json")
    fpjit("quantize", "in.safetensors", "planned.safetensors", "--plan=plan.json")
    assert Path("planned.safetensors").read_bytes() == Path("q.safetensors").read_bytes()
    for name, x in tensors.items():
        expected = mx_round_trip(x.swapaxes(-1, -2)).swapaxes(-1, -2) if x.ndim > 1 else x
        assert_array_equal(found[name], expected, name)


def test_a_row_is_one_output_of_one_expert(fpjit, normal):
    up = normal(2, 16, 8) * np.float32([1, 1e-4])[:, None, None]
    tensors = {"experts.gate_up_proj": up, "experts.down_proj": normal(2, 4, 16)}
    found, _ = round_trip(fpjit, tensors, "int8:block=row")
    steps = np.abs(up).max(axis=1, keepdims=True) / 127
    assert (np.abs(found["experts.gate_up_proj"] - up) <= 0.501 * steps).all()


def test_shapes_overrule_the_config(fpjit, normal):
    Path("config.json").write_text('{"model_type": "gpt2"}')
    tensors = {"h.0.attn.c_attn.weight": normal(96, 32), "h.0.attn.c_proj.weight": normal(32, 32)}
    found, _ = round_trip(fpjit, tensors)
    assert all(np.array_equal(found[name], mx_round_trip(x)) for name, x in tensors.items())


def test_a_config_is_read_as_python_writes_it(fpjit, normal):
    save_file({"w.weight": normal(50, 32), "h.0.l.weight": normal(50, 32)}, "in.safetensors")
    text = json.dumps({"limit": [0, np.inf, -np.inf, np.nan], "note": 'NaN\\"', "vocab_size": 50})
    Path("config.json").write_text(text, "utf-16")
    fpjit.fails(*QUANTIZE, "mxfp4", saying="config.json: it is not UTF-8 text")
    for encoding in ("utf-8", "utf-8-sig"):
        Path("config.json").write_text(text, encoding)
        assert rounded(fpjit.json(*QUANTIZE, "mxfp4")) == {"h.0.l.weight"}
    for size in (50.0, "50"):
        Path("config.json").write_text(json.dumps({"vocab_size": size}))
        assert rounded(fpjit.json(*QUANTIZE, "mxfp4")) == {"h.0.l.weight"}
    Path("config.json").write_text(text[:-1])
    fpjit.fails(*QUANTIZE, "mxfp4", saying="config.json: it is not JSON")
