"""`./dev gpu` on a bundle, with the test driver for a GPU and nothing at hand to build with."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
from bundle import ROOT, SYSTEM_LIBRARY, libraries_of, pack

WITH_PYTORCH = {"PYTHONPATH": sysconfig.get_path("purelib")}
TOOLS = ("bash", "cat", "dirname", "gzip", "tar", "uname")
# Humming needs a real GPU.
STAND_IN = """
import torch

class HummingLayer(torch.nn.Identity):
    def __init__(self, n, k, weight_config, torch_dtype):
        super().__init__()
        assert weight_config["dtype"] == "float4e2m1"
        self.load_from_unquantized = self.transform = lambda *_: None
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    home = tmp_path_factory.mktemp("machine")
    for name in ("include", "src", "formats", "templates", "tests", "bench", "python"):
        shutil.copytree(ROOT / name, home / name)
    shutil.copy(ROOT / "dev", home)
    (home / "build").mkdir()
    pack(Path(os.environ["FPJIT_BUILD"]), home / "build/gpu-bundle.tar.gz")
    (home / "bin").mkdir()
    for name in TOOLS:
        (home / "bin" / name).symlink_to(shutil.which(name))
    (home / "bin/python3").symlink_to(Path(sys.executable).resolve())
    return home


def dev_gpu(machine, selection, status=0, **settings):
    report = machine / "build/gpu-report.txt"
    report.unlink(missing_ok=True)
    settings |= {"PATH": str(machine / "bin"), "CUDA_HOME": str(machine)}
    done = subprocess.run(
        [machine / "dev", "gpu", selection],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return report.read_text() if report.exists() else done.stderr


def test_the_bundle_is_small_and_needs_only_the_c_library(machine, tmp_path, monkeypatch):
    bundle = machine / "build/gpu-bundle.tar.gz"
    assert bundle.stat().st_size < 40e6
    with tarfile.open(bundle) as archive:
        names = archive.getnames()
    assert any("libcriterion" in name for name in names)
    assert not any("nvrtc" in name or "libcuda" in name for name in names)
    assert not any(SYSTEM_LIBRARY.match(Path(name).name) for name in names)

    subprocess.run(["tar", "-xzf", bundle, "-C", tmp_path], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "fpjit"))
    for program in (tmp_path / "fpjit").glob("fpjit*"):
        assert all(tmp_path in path.parents for path in libraries_of(program).values())


def test_tests_pass_and_a_planted_fault_fails_them(machine):
    report = dev_gpu(machine, "tests-cases:storage")
    assert "Emulated sm_90" in report
    assert "Tested: 1 | Passing: 1" in report
    assert "WARNING" not in report
    fault = "? spare_bits : 0=>? 7 : 0"
    assert "FAILED" in dev_gpu(machine, "tests-cases:storage", status=1, TEST_NVRTC_FAULT=fault)


def test_casts_are_verified_and_every_benchmark_runs(machine, tmp_path):
    assert dev_gpu(machine, "verify").count("on sm_90a: 100352 inputs checked, 0 mismatches") == 7
    for part in Path(os.environ["TEST_NVRTC_REAL"]).parent.glob("libnvrtc*"):
        (tmp_path / part.name).symlink_to(part)
    report = dev_gpu(machine, "bench", LD_LIBRARY_PATH=str(tmp_path), **WITH_PYTORCH)
    assert f"cuBLAS is {WITH_PYTORCH['PYTHONPATH']}" in report
    for words in ("times mean nothing", "mxfp4, transposed", "gemm bf16 x e3m2", "compile a gemm"):
        assert words in report
    assert "by narrow:" in report and "the best of 2" in report

    table = machine / "build/gpu-tuning.txt"
    heading, *entries = table.read_text().splitlines()
    assert heading == "fpjit-tuning 1" and len(entries) == report.count("the best of") == 11
    assert all(entry.startswith("target=sm_90a model=Emulated_sm_90 ") for entry in entries)
    assert sum("prepacked" in entry for entry in entries) == 5


def test_a_row_that_fails_spoils_no_other(machine):
    fault = "own_place(stage, i), words + 4 * i)=>own_place(stage, 0), words + 4 * i)"
    rows = "bench:e3m2, 16x|f32 to int3"
    report = dev_gpu(machine, rows, status=1, TEST_NVRTC_FAULT=fault)
    assert "1 FAILED, 1 passed" in report and "cast f32 to int3" in report


def test_python_runs_where_there_is_pytorch(machine):
    assert "not run: PyTorch is not installed" in dev_gpu(machine, "python")
    assert "5 passed" in dev_gpu(machine, "python", **WITH_PYTORCH)


def test_a_peer_is_timed_where_it_is_installed_and_fails_alone(machine, tmp_path):
    assert "not run: PyTorch is not installed" in dev_gpu(machine, "peers")
    rows = "peers:mxfp., M = 16, beside humming"
    assert "not run: humming is not installed" in dev_gpu(machine, rows, **WITH_PYTORCH)
    (tmp_path / "humming").mkdir()
    (tmp_path / "humming/layer.py").write_text(STAND_IN)
    path = f"{WITH_PYTORCH['PYTHONPATH']}:{tmp_path}"
    report = dev_gpu(machine, rows, status=1, PYTHONPATH=path)
    assert "1 passed, 1 FAILED" in report and "times mean nothing" in report


def test_the_tensor_cores_come_first_and_what_never_began_is_reported(machine):
    report = dev_gpu(machine, "checks", status=1, FPJIT_GPU_SECONDS="0").splitlines()
    assert [line.split()[0] for line in report[:3]] == [
        "doctor",
        "tests-instructions",
        "tests-mma",
    ]
    assert report[1].endswith("not begun")


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        (None, 0, "compute-sanitizer is not installed"),
        ("echo Device not supported; exit 1", 0, "compute-sanitizer refused the device"),
        ("echo Invalid read; exit 1", 1, "FAILED"),
        ('shift 2; exec "$@"', 0, "gemms: 3 passed"),
    ],
)
def test_what_the_sanitizer_does_is_reported(machine, script, status, words):
    stand_in = machine / "bin/compute-sanitizer"
    stand_in.unlink(missing_ok=True)
    if script:
        stand_in.write_text(f"#!/bin/sh\n{script}\n")
        stand_in.chmod(0o755)
    assert words in dev_gpu(machine, "sanitizer-racecheck-gemms", status)


def test_what_is_wrong_with_the_machine_or_the_bundle_is_said(machine):
    assert "the driver sees no GPU" in dev_gpu(machine, "", status=1, TEST_DRIVER_GPUS="")
    assert "tests-conformance" in dev_gpu(machine, "nonsense", status=1)
    (machine / "templates/runs.cu").write_text("")
    assert "built from other sources" in dev_gpu(machine, "verify-e2m1")
    (machine / "build/gpu-bundle.tar.gz").unlink()
    assert "./dev gpu-bundle" in dev_gpu(machine, "", status=1)
