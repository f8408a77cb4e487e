"""The commands on GGUF files."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from samples import F16, F32, GGUF_TENSORS, IQ2_XXS, PAIRS, Q8_0, gguf_bytes, string


@pytest.fixture
def model(normal):
    shapes = {
        "token_embd.weight": (F16, 9, 256),
        "blk.0.attn_q.weight": (F16, 4, 256),
        "blk.0.ffn_down_exps.weight": (F16, 2, 3, 256),
        "blk.0.ffn_up.weight": (F16, 4, 96),
        "blk.0.ffn_gate_inp.weight": (F32, 2, 256),
        "blk.0.ssm_x.weight": (F32, 2, 256),
        "blk.0.attn_norm.weight": (F32, 256),
        "output.weight": (F16, 9, 256),
    }
    arrays = {name: normal(*shape).astype("fe"[kind]) for name, (kind, *shape) in shapes.items()}
    entries = {name: (shapes[name][0], x.shape, x.tobytes()) for name, x in arrays.items()}
    Path("in.gguf").write_bytes(gguf_bytes(entries))
    return arrays


def formats(fpjit, path):
    return [t["format"] for t in fpjit.json("info", path)["tensors"]]


def test_weights_and_experts_are_rounded_and_the_metadata_is_kept(fpjit, model):
    words = "quantize", "in.gguf", "out.gguf", "--to=q4_k"
    fpjit.fails(*words, saying="rows have 96 values; the nearest that fits is iq4_nl. --fallback")
    fpjit.fails(*words[:3], "--to=nvfp4", saying="GGUF has no type for e2m1:block=16")
    assert "iq4_nl" in fpjit(*words, "--fallback=iq4_nl").stdout
    assert formats(fpjit, "out.gguf") == [
        "F16",
        "q4_k",
        "q4_k",
        "iq4_nl",
        "F32",
        "F32",
        "F32",
        "F16",
    ]
    written = Path("out.gguf").read_bytes()
    assert [pair in written for pair in PAIRS] == [True, False, True, True]
    assert string(b"general.file_type") + struct.pack("<II", 4, 14) in written

    fpjit("quantize", "in.gguf", "q.safetensors", "--to=q4_k", "--keep=*_up*")
    for path in ("out.gguf", "q.safetensors"):
        fpjit("dequantize", path, f"{path}.npy", "--tensor=blk.0.ffn_down_exps.weight")
    np.testing.assert_array_equal(np.load("out.gguf.npy"), np.load("q.safetensors.npy"))
    with safe_open("q.safetensors", "np") as file:
        assert json.loads(file.metadata()["tokens"]) == ["é", "\\xff"]
        assert file.metadata()["rate"] == "0.25"


def test_a_plan_from_a_sweep(fpjit, model):
    specs = [f"--spec={name}" for name in ("q4_0", "q5_1", "q8_0")]
    fpjit("sweep", "in.gguf", *specs, "--budget=6.5", "--plan=plan.json")
    fpjit("quantize", "in.gguf", "out.gguf", "--plan=plan.json")
    plan = json.loads(Path("plan.json").read_text())["tensors"]
    listed = fpjit.json("info", "out.gguf")["tensors"]
    assert {t["name"]: t["format"] for t in listed if t["quantized"]} == plan and len(plan) == 3


def test_a_tensor_keeps_its_codes_in_its_own_type_and_norms_stay_f32(fpjit, model):
    fpjit("quantize", "in.gguf", "a.gguf", "--to=q6_k", "--keep=*_up*")
    fpjit("quantize", "a.gguf", "b.gguf", "--to=q6_k", "--keep=*_up*")
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
    fpjit("dequantize", "a.gguf", "c.gguf", "--to=f16")
    assert formats(fpjit, "c.gguf") == formats(fpjit, "in.gguf")
    fpjit.fails("quantize", "a.gguf", "in.gguf", "--to=q4_0", saying="fpjit did not quantize")
    fpjit.fails("convert", "a.gguf", "out/", saying="neither the config nor the names")


def test_a_type_that_we_cannot_decode_is_listed_and_copied(fpjit):
    Path("in.gguf").write_bytes(gguf_bytes(GGUF_TENSORS))
    listed = fpjit.json("info", "in.gguf")["tensors"][-1]
    assert (listed["format"], listed["shape"], listed["readable"]) == ("IQ2_XXS", [1, 256], False)
    for command in ("dequantize", "convert"):
        fpjit.fails(command, "in.gguf", "out.safetensors", saying="'d': it is IQ2_XXS")
    fpjit("dequantize", "in.gguf", "out.safetensors", "--keep=d")
    assert load_file("out.safetensors")["b"].tolist() == [[i / 2 for i in range(32)]]
    fpjit("dequantize", "in.gguf", "out.gguf", "--keep=d")
    assert formats(fpjit, "out.gguf") == ["F32", "F32", "F32", "IQ2_XXS"]


def pair(kind, value, key=b"k"):
    return gguf_bytes({}, [string(key) + struct.pack("<I", kind) + value])


SOUND = gguf_bytes(GGUF_TENSORS)
DAMAGED = {
    "header passes the end": SOUND[:100],
    "data passes the end": SOUND[:-40],
    "version 1": gguf_bytes({}, version=1),
    "big-endian": gguf_bytes({}, version=3 << 24),
    "the limits are 262144 and 65536": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "claims 0 tensors and 65537 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 65537),
    "the value of 'k': its header passes": pair(8, struct.pack("<Q", 2**64 - 1)),
    "items pass the end": pair(9, struct.pack("<IQ", 0, 2**40)),
    "nest more than 4 deep": pair(9, struct.pack("<IQ", 9, 1) * 9),
    "13 is no type": pair(13, b"x"),
    "text of up to 65535 bytes": pair(0, b"x", b"k" * 65536),
    "is not UTF-8": pair(0, b"x", b"\xff"),
    "the key 'general.architecture' twice": gguf_bytes({}, PAIRS[:1] * 2),
    "not a power of two": pair(4, struct.pack("<I", 24), b"general.alignment"),
    "it has 5 axes": gguf_bytes({"w": (F32, (1,) * 5, bytes(4))}),
    "shape is too large": gguf_bytes({"w": (F32, (2**40, 2**40), b"")}),
    "its type, 99, is unknown": gguf_bytes({"w": (99, (1,), b"")}),
    "not whole blocks of Q8_0": gguf_bytes({"w": (Q8_0, (32, 1), bytes(34))}),
    "overlap": gguf_bytes({"v": (IQ2_XXS, (256,), b""), "w": (F32, (32,), bytes(128))}),
    "two tensors are named 'a'": SOUND.replace(string(b"b"), string(b"a")),
}


@pytest.mark.parametrize("saying", DAMAGED)
def test_a_damaged_file_gets_an_error_with_the_cause(fpjit, saying):
    Path("in.gguf").write_bytes(DAMAGED[saying])
    fpjit.fails("info", "in.gguf", saying=saying)
