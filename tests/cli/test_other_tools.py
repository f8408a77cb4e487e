"""Layers that another tool quantized, in files with no config."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from oracles import shard, write_entries
from safetensors.numpy import load_file, save_file

QUANTIZE = ("quantize", "in.safetensors", "q.safetensors", "--to", "mxfp4")
DEQUANTIZE = ("dequantize", "in.safetensors", "out.safetensors")
GRID, ROW = np.full((4, 2), 0.3, np.float16), np.full(4, 0.3, np.float32)
INT8, BYTES, WORDS = (np.ones((4, 8), kind) for kind in (np.int8, np.uint8, np.int32))
LAYERS = {
    "LLM.int8": {"weight": INT8, "SCB": ROW},
    "MLX": {"weight": WORDS.astype(np.uint32), "scales": GRID, "biases": GRID},
    "HQQ": {"W_q": BYTES, "scale": GRID, "zero": GRID},
    "quanto": {"weight._data._data": BYTES, "weight._scale": GRID, "weight._shift": GRID},
    "AQLM": {"codes": INT8.astype(np.int16), "codebooks": np.stack([GRID, GRID]), "scales": ROW},
    "FX": {"weight": INT8, "_weight_scale": ROW, "_weight_zero_point": ROW},
    "GPTQ": {"qweight": WORDS, "qzeros": WORDS, "scales": GRID},
    "NF4 in f16": {"weight": GRID.reshape(8, 1), "weight.absmax": ROW, "weight.quant_map": ROW},
    "NF4 in a module": {"weight": GRID.reshape(8, 1), "absmax": ROW},
    "compressed-tensors": {"weight_packed": BYTES, "weight_scale": BYTES},
    "tomorrow's": {"q": BYTES, "alpha": GRID, "beta": ROW},
}


def layer(tool):
    return {f"l.{name}": x for name, x in LAYERS[tool].items()}


@pytest.mark.parametrize("tool", LAYERS)
def test_a_quantized_layer_is_never_rounded_in_part(fpjit, normal, tool):
    save_file(layer(tool) | {"m.weight": normal(4, 32)}, "in.safetensors")
    assert "copied unchanged" in fpjit(*QUANTIZE, "--also", "*").stderr
    fpjit("dequantize", "q.safetensors", "out.safetensors", "--to", "f64")
    found = load_file("out.safetensors")
    for name, x in layer(tool).items():
        np.testing.assert_array_equal(found[name], x, strict=True)
    swept = fpjit.json("sweep", "in.safetensors", "--spec=mxfp4", "--also=*")["tensors"]
    assert [t["name"] for t in swept] == ["m.weight"] and found["m.weight"].dtype == np.float64

    companion = next(name for name, x in layer(tool).items() if x is not INT8 and name != "weight")
    Path("plan.json").write_text(json.dumps({"fpjit_plan": 1, "tensors": {companion: "e4m3"}}))
    fpjit.fails(*QUANTIZE, "--plan", "plan.json", saying=f"a spec for '{companion}', which is")


@pytest.mark.parametrize("words", [QUANTIZE, DEQUANTIZE])
@pytest.mark.parametrize("tool", ["compressed-tensors", "GPTQ"])
def test_a_model_of_such_layers_is_a_failure(fpjit, normal, tool, words):
    rest = {"embed_tokens.weight": normal(8, 32), "norm.weight": normal(32)}
    save_file(layer(tool) | rest, "in.safetensors")
    fpjit.fails(*words, saying="quantized by another tool, and no config beside it says how")


def test_masks_and_indexes_are_no_codes(fpjit, normal):
    beside = {"l.mask": BYTES, "l.order": WORDS, "attn.bias": BYTES, "attn.masked_bias": ROW}
    save_file(beside | {"l.weight": normal(4, 8), "attn.q.weight": normal(4, 8)}, "in.safetensors")
    done = fpjit.json(*QUANTIZE)
    assert {t["name"] for t in done["tensors"] if t["quantized"]} == {"l.weight", "attn.q.weight"}


@pytest.mark.parametrize("name", ["l.weight_scale_inv", "l.scale_weight", "l.weight.scales"])
def test_fp8_is_never_read_without_its_scales(fpjit, name):
    scale = ("F32", [1], np.float32(0.3).tobytes())
    write_entries("in.safetensors", {"l.weight": ("F8_E4M3", [1], b"\x7e"), name: scale})
    for words in (QUANTIZE, DEQUANTIZE):
        fpjit.fails(*words, saying=f"'{name}' looks like its scales")


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("words", [("quantize", "--to=mxfp4"), ("dequantize",)])
def test_nor_is_it_when_they_are_in_another_shard(fpjit, normal, words, index):
    codes = normal(4, 32).astype(ml_dtypes.float8_e4m3fn)
    first = (
        shard({"l.weight": codes, "l.weight_scale": ROW}, index=index)
        / "model-00001-of-00002.safetensors"
    )
    fpjit.fails(*words, first, "out.safetensors", saying="may be in another shard")
    fpjit.fails("sweep", first, saying="left out")


def test_bare_fp8_is_read_from_the_whole_checkpoint(fpjit, normal):
    codes = normal(4, 32).astype(ml_dtypes.float8_e4m3fn)
    folder = shard({"l.weight": codes, "l.bias": ROW})
    fpjit("dequantize", folder, "out.npy", "--tensor", "l.weight")
    np.testing.assert_array_equal(np.load("out.npy"), codes.astype(np.float32))
