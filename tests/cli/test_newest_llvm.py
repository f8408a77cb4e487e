"""fpjit may be built with a newer LLVM than CI's, which must take the same IR."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

FPJIT = Path(os.environ["FPJIT_BUILD"]) / "fpjit"
LLC = shutil.which("llc-22")
TARGETS = ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni"]
TARGETS += ["aarch64", "aarch64-dot"]
PROGRAM = """
%x = input f32
%a = cast %x to mxint8
%b = input mxfp4
%c = input int12
%d = input nf4
%e = input e4m3
%p = gemm %a, %b.T
%q = gemm %c, %c.T
%r = gemm %x, %d.T
%s = gemm %x, %e.T
%t = cast %x to mxfp6
%u = cast %x to nf4
""" + "".join(f"output %{name}\n" for name in "pqrstu")


@pytest.mark.skipif(not LLC, reason="LLVM 22 is not installed; ./dev test installs it")
@pytest.mark.parametrize("schedule", ["wide", "narrow"])
@pytest.mark.parametrize("target", TARGETS)
def test_the_ir_of_each_target_compiles(target, schedule):
    emit = [FPJIT, "emit", "-", "--target", target, "--schedule", schedule]
    # Other targets sum wide integers in f64, which a narrow product cannot.
    takes_int12 = schedule == "wide" or target.startswith(("x86-64-v3", "x86-64-v4"))
    program = PROGRAM if takes_int12 else PROGRAM.replace("int12", "int8")
    source = subprocess.check_output(emit, input=program, text=True)
    assembly = subprocess.check_output([LLC, "-O0"], input=source, text=True)
    assert ("vpdpbusd" in assembly) == ("vpdpwssd" in assembly) == target.endswith("vnni")
