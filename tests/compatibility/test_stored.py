"""Every later version must open the files in stored/. Add files for a new format; change none."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file
from transformers.pytorch_utils import Conv1D

import fpjit
import fpjit.torch

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FPJIT_CACHE_DIR", str(tmp_path / "cache"))


def command(*words):
    return subprocess.check_output([sys.executable, "-m", "fpjit", *map(str, words)], text=True)


@pytest.mark.parametrize(
    ("name", "decoded"),
    [("quantized-1", "decoded"), ("quantized-2", "decoded-2"), ("quantized-3", "decoded-3")],
)
def test_a_quantized_file_decodes_as_it_did(name, decoded):
    command("dequantize", STORED / f"{name}.safetensors", "decoded.safetensors")
    found, expected = load_file("decoded.safetensors"), load_file(STORED / f"{decoded}.safetensors")
    assert found.keys() == expected.keys() and len(found) > 8
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)
    assert fpjit.load_metadata("decoded.safetensors") == {"note": "kept"}


def test_a_plan_is_followed():
    words = ("quantize", STORED / "decoded.safetensors", "q.safetensors", "--json")
    done = json.loads(command(*words, "--plan", STORED / "plan-1.json"))
    specs = {t["name"]: fpjit.Spec(t["spec"]) for t in done["tensors"] if t["quantized"]}
    assert specs == {"mx": fpjit.Spec("mxfp4"), "table": fpjit.Spec("int6:block=32")}


@pytest.mark.parametrize(("name", "block"), [("plan-1-turned", (1, 32)), ("plan-2", (32, 1))])
def test_a_plans_blocks_lie_as_its_version_says(name, block):
    fpjit.save("plain.safetensors", {"c_fc.weight": np.ones((32, 64)), "c_fc.bias": np.ones(64)})
    command("quantize", "plain.safetensors", "q.safetensors", "--plan", STORED / f"{name}.json")
    assert fpjit.load("q.safetensors")["c_fc.weight"].spec.block == block


def test_a_tuning_table_is_imported_whole():
    table = (STORED / "tuning-1.txt").read_text()
    exported = command("tune", "--import", STORED / "tuning-1.txt", "--export", "-")
    assert set(table.splitlines()[1:]) <= set(exported.splitlines())


def test_a_scaling_state_goes_on():
    state = fpjit.ScalingState.restore((STORED / "scaling-1.txt").read_text())
    assert (state.count, state.scale, state.warming_up) == (5, 32, False)
    q = state.quantize([1.0])
    assert (state.scale, fpjit.dequantize(q).tolist()) == (4, [1])


def test_a_program_runs():
    kernel = fpjit.compile((STORED / "program.fpir").read_text())
    x = np.float32([[1, 2.4, -3, 12]])
    y = kernel(x=x, w=fpjit.quantize([[1, 1, 0, 0.5]], "mxfp4"), gain=2)
    assert y.tolist() == [[18]]


def test_pickles_open():
    stored = pickle.loads((STORED / "objects-1.pickle").read_bytes())
    assert stored["spec"] is fpjit.Spec("e3m1:bias=5")
    for name, kind in [("numpy", np.ndarray), ("torch", torch.Tensor)]:
        values = fpjit.dequantize(stored[name])
        assert isinstance(values, kind) and values.tolist() == [[-1, 0, 2.5], [6, -4, 1]]
        assert stored[name].unpack().tolist() == [[1, 3, 8], [11, 1, 6]]
    state = stored["state"]
    assert (state.count, state.scale, state.amax.tolist()) == (1, 32, [11, 0])
    assert stored["kernel"](x=[[1, -2]]).tolist() == [[-1, 2]]


def test_a_pickled_convolution_opens():
    q = pickle.loads((STORED / "folded-1.pickle").read_bytes())
    expected = load_file(STORED / "decoded-2.safetensors")["conv.weight"]
    np.testing.assert_array_equal(fpjit.dequantize(q), expected, strict=True)


def test_pickles_of_written_formats_decode_as_they_did():
    """A pickle has only the name of a format that ships, so its decoder must never change."""
    expected = load_file(STORED / "decoded-3.safetensors")
    stored = pickle.loads((STORED / "written-1.pickle").read_bytes())
    assert stored.keys() == expected.keys()
    for name, q in stored.items():
        np.testing.assert_array_equal(fpjit.dequantize(q), expected[name], strict=True)


def test_a_state_with_a_written_format_loads():
    stored = torch.load(STORED / "written-1.pt", weights_only=False)
    model = fpjit.torch.pack(torch.nn.Sequential(torch.nn.Linear(4, 2)), weights="q4_1")
    model.load_state_dict(stored["state"])
    for each in (model, stored["packed"]):
        torch.testing.assert_close(each(X), stored["output"])


def test_a_calibrated_model_and_its_state_load():
    stored = torch.load(STORED / "calibrated-1.pt", weights_only=False)
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    fpjit.torch.convert(model, weights=stored["spec"], calibration=[torch.eye(4)])
    model.load_state_dict(stored["state"])
    for each in (model, stored["converted"]):
        torch.testing.assert_close(each(X), stored["output"])


# Each stored model rounds this to [1, 3, 0, -2] and its weights to [[1, 2, 3, 6], [0.5, 0, -1, 4]].
# Its bias is [10, 20].
X = torch.tensor([1.0, 3.01, 0.0, -2.0])


@pytest.mark.parametrize(
    ("name", "read"),
    [("packed-1.safetensors", safetensors.torch.load_file), ("packed-1.pt", torch.load)],
)
def test_a_packed_models_state_loads(name, read):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    fpjit.torch.pack(model, weights="mxfp4", activations=fpjit.ScalingState("e4m3"))
    model.load_state_dict(read(STORED / name))
    assert model[0].activations.scaling.count == 1 and model(X).tolist() == [5, 12.5]


def test_pickled_models_run():
    models = torch.load(STORED / "models-1.pt", weights_only=False)
    assert list(models) == ["converted", "transposed", "packed"]
    for model in models.values():
        assert model[0].activations.scaling.count == 1 and model(X).tolist() == [5, 12.5]


TOKENS = torch.tensor([[1, 4, 2]])


def tied_network():
    layers = torch.nn.Embedding(5, 4), torch.nn.Conv1d(3, 3, 1), Conv1D(4, 4), torch.nn.Linear(4, 5)
    layers[3].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("also", [(), "3"])
def test_a_state_with_other_layers_packed_loads(also):
    """Version 1 packed a tied head without its embedding, and no convolution."""
    stored = torch.load(STORED / "tied-1.pt", weights_only=False)
    model = fpjit.torch.pack(tied_network(), weights="mxfp4", also=also)
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(TOKENS), stored["output"])
    assert list(model.state_dict()) == list(stored["state"])


@pytest.mark.parametrize("name", ["tied-1", "tied-2"])
def test_pickled_models_with_each_kind_of_layer_run(name):
    stored = torch.load(STORED / f"{name}.pt", weights_only=False)
    for model in (stored["converted"], stored["packed"]):
        torch.testing.assert_close(model(TOKENS), stored["output"])
    assert isinstance(stored["packed"][2], fpjit.torch.TransposedLinear)
    stored["packed"].load_state_dict(stored["state"])


def test_a_folder_of_transformers_loads():
    model = transformers.AutoModelForCausalLM.from_pretrained(STORED / "pretrained-1")
    expected = safetensors.torch.load_file(STORED / "pretrained-1" / "expected.safetensors")
    torch.testing.assert_close(model(TOKENS).logits, expected["logits"])
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.activations.scaling.count == 1


def test_a_folder_of_quantized_files():
    model = transformers.AutoModelForCausalLM.from_pretrained(STORED / "pretrained-2")
    expected = safetensors.torch.load_file(STORED / "pretrained-2" / "expected.safetensors")
    torch.testing.assert_close(model(TOKENS).logits, expected["logits"])
    layer = model.transformer.h[0].mlp.c_fc
    assert (layer.weight.spec, layer.activations.spec) == (fpjit.Spec("nvfp4"), fpjit.Spec("mxfp8"))
