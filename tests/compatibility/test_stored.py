"""Every later version must open the files in stored/. Add files for a new format; change none."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fpjit

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FPJIT_CACHE_DIR", str(tmp_path / "cache"))


def command(*words):
    return subprocess.check_output([sys.executable, "-m", "fpjit", *map(str, words)], text=True)


def test_a_quantized_file_decodes_as_it_did():
    command("dequantize", STORED / "quantized-1.safetensors", "decoded.safetensors")
    found, expected = load_file("decoded.safetensors"), load_file(STORED / "decoded.safetensors")
    assert found.keys() == expected.keys() and len(found) > 8
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)
    assert fpjit.load_metadata("decoded.safetensors") == {"note": "kept"}


def test_a_plan_is_followed():
    words = ("quantize", STORED / "decoded.safetensors", "q.safetensors", "--json")
    done = json.loads(command(*words, "--plan", STORED / "plan-1.json"))
    specs = {t["name"]: fpjit.Spec(t["spec"]) for t in done["tensors"] if t["quantized"]}
    assert specs == {"mx": fpjit.Spec("mxfp4"), "table": fpjit.Spec("int6:block=32")}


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
