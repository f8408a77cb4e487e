"""--device and GPU targets, on the test driver."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "spec",
    [
        "mxfp4",
        "e3m1:bias=5,round=stochastic",
        "int8:block=col",
        "nvfp4",
        "int4:block=8,rule=minmax",
    ],
)
def test_files_are_the_same_from_either_device(fpjit, normal, monkeypatch, spec):
    tensors = {"w": normal(3, 11, 40), "one": normal(1)[0, ...], "none": normal(0, 4)}
    save_file(tensors, "in.safetensors")
    monkeypatch.setenv("FPJIT_LOG", "1")
    reports = {}
    for device in ("cpu", "cuda"):
        small, back = f"{device}.safetensors", f"{device}-back.safetensors"
        flags = ["--to", spec, "--seed=3", "--device", device]
        reports[device] = fpjit("quantize", "in.safetensors", small, *flags)
        log = fpjit("dequantize", small, back, "--device", device).stderr
        assert ("sm_90a" in log) == ("sm_90a" in reports[device].stderr) == (device == "cuda")
    assert reports["cpu"].stdout == reports["cuda"].stdout
    for name in ("{}.safetensors", "{}-back.safetensors"):
        assert Path(name.format("cpu")).read_bytes() == Path(name.format("cuda")).read_bytes()


@pytest.mark.parametrize("number", range(6))
def test_random_definitions_go_through_files(fpjit, conform, normal, number):
    """The conformance tests hold these same formats' casts in memory against the reference."""
    source = conform("sources", number, 1).stdout.splitlines()[0]
    Path("trip.fpir").write_text(
        f"{source}\n%x = input f32\n%y = cast(cast(%x, random), f32)\noutput %y"
    )
    save_file({"x": normal(11, 71)}, "in.safetensors")
    fpjit("run", "trip.fpir", "x=in.safetensors", "y=expected.npy", "--seed=3")
    for device in ("cpu", "cuda"):
        small = f"{device}.safetensors"
        fpjit("quantize", "in.safetensors", small, "--to", source, "--seed=3", "--device", device)
        fpjit("dequantize", small, "back.npy", "--device", device)
        np.testing.assert_array_equal(np.load("back.npy"), np.load("expected.npy"))


def test_cast_run_and_verify(fpjit, normal, monkeypatch):
    monkeypatch.setenv("TEST_DRIVER_GPUS", "80,120")
    numbers = ["cast", "mxfp6", "0.3", "-500", "1e-3"]
    assert fpjit(*numbers, "--device", " CUDA:1 ").stdout == fpjit(*numbers).stdout
    report = fpjit.json("verify", "e2m1", "--samples=5000", "--device=cuda:1")
    assert (report["target"], report["mismatches"]) == ("sm_120a", 0)

    x = normal(20, 33)
    np.save("x.npy", np.asfortranarray(x))
    Path("square.fpir").write_text("%x = input f32\n%y = gemm %x, %x.T\noutput %y\n")
    fpjit("run", "square.fpir", "x=x.npy", "y=y.npy", "--device=cuda")
    assert_allclose(np.load("y.npy"), x @ x.T, atol=1e-4)


def test_a_device_that_cannot_be_had_is_an_error_and_never_the_cpu(fpjit, normal, monkeypatch):
    np.save("x.npy", normal(4))
    job = ["quantize", "x.npy", "q.safetensors", "--to=e4m3"]
    for name in ("gpu", "cuda:", "cuda:-1", "cuda:1x", "cpu:0", ""):
        fpjit.fails(*job, "--device", name, saying="cpu, cuda and cuda:N", status=2)
    fpjit.fails(*job, "--device=cuda:1", saying="there is no cuda:1")
    monkeypatch.setenv("FPJIT_NVRTC", "missing.so")
    fpjit.fails(*job, "--device=cuda", saying="cannot open NVRTC")
    monkeypatch.setenv("FPJIT_CUDA_DRIVER", "missing.so")
    fpjit.fails(*job, "--device=cuda", saying="cannot open the CUDA driver")
    gpus = fpjit.json("doctor")["gpus"]
    assert gpus["ok"] is None and "not available: cannot open the CUDA" in gpus["detail"]
    assert "PROBLEM" in fpjit("doctor", "--device=cuda", status=1).stdout


def test_doctor_lists_the_gpus_and_tries_one(fpjit):
    report = fpjit.json("doctor", "--device=cuda")
    assert "cuda:0 is Emulated sm_90 (sm_90a" in report["gpus"]["detail"]
    assert report["gpu_kernel"]["detail"].endswith("differs from the reference in 0")


def test_emit_shows_each_stage_for_a_gpu(fpjit):
    def stage(name, target):
        return fpjit("emit", EXAMPLES / "linear.fpir", "--stage", name, "--target", target).stdout

    assert "# pass 1" in stage("graph", "sm_90")
    assert "load totals or a panel" in stage("lanes", "sm_90")
    assert "for sm_90a" in stage("source", "cuda")
    assert ".target sm_89" in stage("asm", "sm_89")
    for target in ("sm_", "sm_70", "sm_80a", "sm_90b", "sm_99999999999"):
        fpjit.fails("emit", EXAMPLES / "linear.fpir", "--target", target, saying="sm_75 or a newer")
