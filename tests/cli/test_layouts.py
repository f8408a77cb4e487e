"""The commands on other tools' checkpoints. tests/peers holds their values against those tools."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from oracles import shard
from safetensors.numpy import load_file
from samples import CHECKPOINTS, E4M3, codes, compressed, layer, method, scales, write_folder

TO_COMPRESSED = ("--layout", "compressed-tensors")


def decoded(fpjit, path):
    fpjit("dequantize", path, "decoded.safetensors")
    return load_file("decoded.safetensors")


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_command_sees_a_layer_as_one_weight(fpjit, name):
    write_folder(*CHECKPOINTS[name])
    (listed,) = (t for t in fpjit.json("info", "in")["tensors"] if t["quantized"])
    values = decoded(fpjit, "in")[listed["name"]]
    assert list(values.shape) == listed["shape"] and values.dtype == np.float32
    assert listed["bits_per_value"] == 8 * listed["bytes"] / values.size

    fpjit("convert", "in", "own/")
    np.testing.assert_array_equal(decoded(fpjit, "own")[listed["name"]], values)
    options = "--tensors", listed["name"]
    done = fpjit.json("quantize", "in", "q.safetensors", "--to", "e3m2", *options)["total"]
    error = decoded(fpjit, "q.safetensors")[listed["name"]] - values
    assert done["largest_error"] == pytest.approx(np.abs(error).max())
    swept = fpjit.json("sweep", "in", "--spec", "e3m2", *options)["candidates"]
    assert swept[0]["sqnr_db"] == pytest.approx(done["sqnr_db"], abs=0.01)


def test_info_lists_tensors_formats_and_bits(fpjit):
    config, tensors = CHECKPOINTS["int4"]
    write_folder(config, tensors | {"norm.weight": scales(np.float16, 32)})
    lines = [line.split() for line in fpjit("info", "in").stdout.splitlines()]
    assert ["m.l.weight", "8x32", "5.750", "uint4:block=16,scale=f16,rule=minmax"] in lines
    assert ["1", "32", "16.000", "F16"] in lines and ["2", "288", "6.889", "all"] in lines
    assert lines[-1] == ["The", "layout", "is", "compressed-tensors."]
    fpjit.fails("info", "missing.gguf", saying="No such file")
    fpjit.fails("info", "in", "--values", saying="no option but", status=2)


def test_a_program_takes_a_layer_or_its_stored_tensors(fpjit):
    write_folder(*CHECKPOINTS["awq"])
    spec = "uint4:block=16,scale=f16,zeros=yes"
    Path("p.fpir").write_text(f"%w = input {spec}\n%y = cast %w to f32\noutput %y")
    fpjit("run", "p.fpir", "w=in:m.l.weight", "y=y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), decoded(fpjit, "in")["m.l.weight"])
    Path("p.fpir").write_text("%w = input f16\n%y = cast %w to f32\noutput %y")
    fpjit("run", "p.fpir", "w=in:m.l.scales", "y=y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), CHECKPOINTS["awq"][1]["m.l.scales"])


def test_scales_may_lie_in_another_shard(fpjit):
    config, tensors = CHECKPOINTS["fp8"]
    write_folder(config, tensors)
    (shard(tensors) / "config.json").write_text(json.dumps(config))
    np.testing.assert_equal(decoded(fpjit, "model"), decoded(fpjit, "in"))
    for number in "12":
        part = f"model/model-0000{number}-of-00002.safetensors"
        fpjit.fails("dequantize", part, "x.safetensors", saying="give the folder")


def test_a_config_is_not_about_a_file_that_only_lies_beside_it(fpjit):
    write_folder(*CHECKPOINTS["gptq"])
    fpjit("dequantize", "in", "in/decoded.safetensors")
    assert fpjit.json("info", "in/decoded.safetensors")["layout"] is None
    Path("in/model.safetensors").rename("in/gptq_model-4bit.safetensors")
    assert fpjit.json("info", "in/gptq_model-4bit.safetensors")["layout"] == "gptq"


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_nothing_is_decoded_without_any_of_its_parts(fpjit, name):
    config, tensors = CHECKPOINTS[name]
    for missing in tensors:
        if not missing.endswith(("_shape", "input_scale", "g_idx")):
            write_folder(config, {key: x for key, x in tensors.items() if key != missing})
            fpjit.fails("dequantize", "in", "out.safetensors", saying="in: ")


def changed(name, path, value):
    config, tensors = copy.deepcopy(CHECKPOINTS[name])
    own = config.get("quantization_config") or config["quantization"]
    *parents, key = path.replace("weights.", "config_groups.g.weights.").split(".")
    for parent in parents:
        own = own[parent]
    own[key] = value
    return config, tensors


def with_tensor(name, **tensors):
    return CHECKPOINTS[name][0], CHECKPOINTS[name][1] | layer(**tensors)


@pytest.mark.parametrize(
    ("checkpoint", "saying"),
    [
        (changed("gptq", "quant_method", "aqlm"), "the method 'aqlm'"),
        (changed("gptq", "bits", 8), "'m.l.g_idx', with 64 bytes"),
        (changed("gptq", "group_size", 8), "'m.l.scales' would be 4x8, but it is 2x8"),
        (changed("gptq", "group_size", "big"), "no size of a group"),
        (changed("gptq", "checkpoint_format", "marlin"), "'marlin'"),
        (changed("gptq", "dynamic", {"-:.*l": {}}), "leave it out"),
        (changed("awq", "version", "gemv"), "'gemv'"),
        (changed("int4", "weights.num_bits", 3), "'m.l.weight_packed' would be 8x3"),
        (changed("int4", "weights.num_bits", 12), "12 bits"),
        (changed("int4", "weights.symmetric", True), "'m.l.weight_zero_point' is zero, but it"),
        (changed("int4", "weights.type", "float"), "zero points for codes that are no integers"),
        (changed("int4", "weights.strategy", "spiral"), "'spiral' is unknown"),
        (changed("int4", "format", "marlin-24"), "'marlin-24'"),
        (changed("int4", "ignore", ["re:m\\."]), "says to ignore it"),
        (changed("int4", "ignore", ["re:(m"]), "pattern '(m' fails"),
        (changed("int4", "config_groups.g.targets", ["m.k"]), "no scheme for it"),
        (changed("int4", "sparsity_config", {"format": "sparse-bitmask"}), "stored sparse"),
        (changed("int4", "transform_config", {"config_groups": {}}), "has transforms"),
        (changed("nvfp4", "weights.group_size", 32), "has a global scale"),
        (changed("nvfp4", "weights.num_bits", 8), "floats of 8 bits, but its codes are U8"),
        (changed("lut-b", "weights.block_structure", [8, 32]), "not the tiles"),
        (changed("modelopt", "quant_algo", "W4A8_AWQ"), "'W4A8_AWQ'"),
        (changed("modelopt", "quant_algo", "FP8"), "has FP8, but its codes are U8"),
        (changed("fp8", "weight_block_size", [128, 128]), "would be 2x1x1, but it is 2x2x2"),
        (changed("mlx", "group_size", 16), "would be 8x2"),
        (changed("mlx", "mode", "lattice"), "'lattice'"),
        (with_tensor("gptq", g_idx=np.arange(32, dtype=np.int32)), "column 2 is in group 2"),
        (with_tensor("gptq", weight=scales(np.float16, 8, 32)), "has both"),
        (with_tensor("nvfp4", weight_scale=scales(np.float32, 8, 2)), "cannot be F32"),
        (with_tensor("int4", weight_shape=np.int64([8, -1])), "its shape is not"),
        ((method("fp8"), layer(weight=scales(np.float16, 8, 32))), "no tensor holds such codes"),
    ],
)
def test_an_error_names_what_disagrees(fpjit, checkpoint, saying):
    write_folder(*checkpoint)
    fpjit.fails("dequantize", "in", "out.safetensors", saying=saying)


def test_a_pattern_that_backtracks_for_ever_is_an_error(fpjit):
    config = compressed("naive-quantized", type="float")
    config["quantization_config"]["ignore"] = ["re:(a*)*\\d"]
    name = "a" * 60
    write_folder(
        config, {f"{name}.weight": codes(E4M3, 2, 2), f"{name}.weight_scale": np.ones(1, "f")}
    )
    fpjit.fails("info", "in", saying="limit exceeded")


@pytest.mark.parametrize("name", ["nvfp4", "int4", "lut-b", "awq"])
def test_convert_changes_no_value(fpjit, name):
    write_folder(*CHECKPOINTS[name])
    fpjit("convert", "in", "out", *TO_COMPRESSED)
    assert fpjit.json("info", "out")["layout"] == "compressed-tensors"
    np.testing.assert_equal(decoded(fpjit, "out"), decoded(fpjit, "in"))


@pytest.mark.parametrize(
    ("name", "saying"),
    [
        ("mlx", "cannot hold mlx_affine; the nearest that it can is"),
        ("bitsandbytes", "cannot hold a table of values; the nearest that it can is nvfp4"),
        ("gptq", "the nearest that it can is uint4:block=32,scale=bf16,zeros=yes"),
        ("gpt-oss", "stack of experts"),
    ],
)
def test_or_it_refuses(fpjit, name, saying):
    write_folder(*CHECKPOINTS[name])
    fpjit.fails("convert", "in", "out", *TO_COMPRESSED, saying=saying)
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_a_tensor_scale_becomes_a_divisor_only_if_no_bit_changes(fpjit):
    write_folder(*with_tensor("modelopt", weight_scale_2=np.array(0.25, "f")))
    assert "any scales for that are left out" in fpjit("convert", "in", "a", *TO_COMPRESSED).stderr
    assert decoded(fpjit, "a").keys() == {"m.l.weight"}
    np.testing.assert_equal(decoded(fpjit, "a")["m.l.weight"], decoded(fpjit, "in")["m.l.weight"])

    write_folder(*with_tensor("modelopt", weight_scale_2=np.array(0.37, "f")))
    fpjit.fails("convert", "in", "b", *TO_COMPRESSED, saying="would change some last bits")
    assert "became divisors" in fpjit("quantize", "in", "b", "--to=nvfp4", *TO_COMPRESSED).stderr
    values = [decoded(fpjit, path)["m.l.weight"] for path in ("in", "b")]
    np.testing.assert_allclose(*values, rtol=2.4e-7)


def test_deepseeks_activations_go_along(fpjit):
    tensors = layer(weight=codes(E4M3, 8, 200), weight_scale_inv=np.uint8([[126, 129]]))
    write_folder(method("fp8", weight_block_size=[128, 128]), tensors)
    fpjit("convert", "in", "out", *TO_COMPRESSED)
    assert fpjit.json("info", "out")["activations"] == "e4m3:block=128"
    np.testing.assert_equal(decoded(fpjit, "out"), decoded(fpjit, "in"))
    fpjit("convert", "in", "bare", *TO_COMPRESSED, "--activations", "none")
    assert fpjit.json("info", "bare")["activations"] is None
    fpjit.fails("convert", "in", "x", *TO_COMPRESSED, "--activations=nf4", saying="int8:block=row")
