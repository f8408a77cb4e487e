"""Checkpoints with as many tensors as a mixture of experts."""

import json
import os
import random
import resource
from pathlib import Path

import numpy as np
import pytest
from oracles import limit, read_raw, write_entries, write_zeros

EXPERTS = [
    f"layers.{layer}.experts.{expert}.weight" for layer in range(60) for expert in range(768)
]
FP8, BYTE, FLOAT = ("F8_E4M3", [1], b"\x38"), ("U8", [1], b"\1"), ("F32", [1], bytes(4))
# Each command here needs a few seconds, and would need minutes to scan for each name.
A_MINUTE = limit(resource.RLIMIT_CPU, 60)


def left_out(done):
    return {row["name"]: row["reason"] for row in json.loads(done.stdout)["left_out"]}


def test_each_expert_is_paired_with_its_own_scales(fpjit):
    scales = {f"{name}_scale_inv": FLOAT for name in EXPERTS}
    write_entries("in.safetensors", dict.fromkeys(EXPERTS, FP8) | scales | {"norm": FLOAT})
    sweep = ("sweep", "in.safetensors", "--spec=mxfp4", "--also=*", "--json")
    reasons = left_out(fpjit(*sweep, preexec_fn=A_MINUTE))
    assert reasons.keys() == {*EXPERTS, *scales}
    for name in EXPERTS:
        assert f"'{name}_scale_inv'" in reasons[name]
        assert f"'{name}'" in reasons[f"{name}_scale_inv"]

    quantize = ("quantize", "in.safetensors", "q.safetensors", "--to=mxfp4", "--keep=*.weight")
    fpjit(*quantize, "--also=*", preexec_fn=A_MINUTE)
    manifest = read_raw("q.safetensors")[0]["__metadata__"]["fpjit.tensors"]
    assert list(json.loads(manifest)) == ["norm"]


@pytest.mark.parametrize(
    ("codes", "name", "claimed", "spared"),
    [
        (FP8, "a.w", ["a.w_scale", "a.absmax", "a.sub.scale"], ["a.bias", "ab.scale", "scale"]),
        (BYTE, "a.w", ["a.w.scales", "a.absmax"], ["a.sub.scale", "b.scale"]),
        (FP8, "w", ["w_scale", "scale", "a.scale"], ["w2"]),
        (BYTE, "w", ["w_scale", "w.scale"], ["scale", "v_scale"]),
        (FP8, "scaler.w", ["scaler.scale"], ["scaler.bias", "scaler.w2"]),
    ],
)
def test_codes_claim_only_the_scales_beside_them(fpjit, codes, name, claimed, spared):
    write_entries("in.safetensors", dict.fromkeys(spared + claimed, FLOAT) | {name: codes})
    reasons = left_out(fpjit("sweep", "in.safetensors", "--spec=mxfp4", "--also=*", "--json"))
    assert reasons.keys() == {name, *claimed}
    assert codes is BYTE or f"'{claimed[0]}'" in reasons[name]


def test_a_name_is_found_among_those_that_start_with_it(fpjit):
    names = ["w1", "w", "é", "w10", "W", "w.1", "v"]
    write_entries(
        "in.safetensors", {n: ("F32", [], np.float32(i).tobytes()) for i, n in enumerate(names)}
    )
    for index, name in enumerate(names):
        fpjit("dequantize", "in.safetensors", "out.npy", "--tensor", name)
        assert np.load("out.npy") == index
    for name in ("A", "w.", "w100", "ü"):
        fpjit.fails("dequantize", "in.safetensors", "out.npy", "--tensor", name, saying="no tensor")


def test_a_plan_never_gives_a_louder_copy_fewer_bits(fpjit, normal):
    x, dice = np.tile(normal(32), (2, 1)), random.Random(1)
    levels = {name: dice.randrange(8) for name in EXPERTS[:5000]}
    write_entries(
        "in.safetensors", {n: ("F32", [2, 32], (x * 2**k).tobytes()) for n, k in levels.items()}
    )
    ranges = ("--kinds=int", "--block=32", "--scale=e8m0")
    plan = fpjit.json("sweep", "in.safetensors", *ranges, "--budget=6.25")["plan"]
    assert plan["total"]["bits_per_value"] == pytest.approx(6.25, abs=1e-3)
    pairs = sorted({(levels[name], int(spec[3])) for name, spec in plan["tensors"].items()})
    bits = [width for _, width in pairs]
    assert bits == sorted(bits) and {*bits} == {4, 5, 6, 7, 8}


def test_the_pages_of_finished_tensors_are_given_back(fpjit):
    count, side = 1024, 256
    Path("model").mkdir()
    for number, prefix in enumerate("ab", 1):
        write_zeros(f"model/model-{number}-of-2.safetensors", count, side, prefix)
    peak = fpjit.peak_kilobytes("quantize", "model", "out.safetensors", "--to=bf16")
    os.remove("out.safetensors")
    # Either shard, or the output, would alone be more.
    assert 1024 * peak < count * 4 * side * side
