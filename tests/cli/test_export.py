"""Exported kernels, run by a C program beside a copy of the library that has no compiler."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

BUILD = Path(os.environ["FPJIT_BUILD"])
HERE = Path(__file__).parent
IS_X86 = platform.machine() == "x86_64"
OWN_TARGET = "x86-64-v3" if IS_X86 else "aarch64"
PROGRAMS = {
    "round.fpir": '# "Rounds" \\ ??/ é\n%w = input f32\n%q = cast %w to mxfp4\noutput %q\n',
    "layer.fpir": "%x = input f32\n%w = input mxfp4\n%y = gemm cast(%x, bf16), %w.T\noutput %y\n",
}
HINTS = ("--prepacked", "layer.w", "--shape", "x=3,256x64", "--shape", "layer.w=80x64")


@pytest.fixture(autouse=True)
def programs(scratch):
    for name, text in PROGRAMS.items():
        Path(name).write_text(text)
    Path("runtime").mkdir()
    shutil.copy(BUILD / "libfpjit.so.0", "runtime")


def link(*more, compiler="cc", library="runtime/libfpjit.so.0"):
    words = [compiler, HERE / "exported.c", "-I.", f"-I{HERE.parents[1]}/include", *more, library]
    rpath = f"-Wl,--fatal-warnings,-rpath,{Path(library).resolve().parent}"
    subprocess.run([*words, "-std=c11", "-Wall", "-Werror", rpath], check=True)


def run(*words, **environment):
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)


def check_result(done):
    """Gives the instruction set that ran."""
    assert done.returncode == 0, done.stderr
    target, compiles, *found = done.stdout.split()
    x, w = ((np.arange(n * 64).reshape(n, 64) + np.arange(n)[:, None]) % 7 - 3 for n in (3, 80))
    assert compiles == "0"
    assert list(map(float, found)) == (x @ w.T).ravel().tolist()
    return target


def test_an_object_runs_with_no_compiler(fpjit):
    fpjit("export", *PROGRAMS, *HINTS, "--target", OWN_TARGET, "-o", "kernels")
    link("kernels.o", "-DIS_LINKED")
    assert check_result(run("./a.out", "cpu")) == OWN_TARGET


def test_the_library_is_smaller_than_a_megabyte():
    subprocess.run(["strip", "runtime/libfpjit.so.0"], check=True)
    assert Path("runtime/libfpjit.so.0").stat().st_size < 1_000_000


def test_one_bundle_serves_two_architectures_and_a_gpu(fpjit):
    targets = [f"--target={name}" for name in ("x86-64-v3", "aarch64", "aarch64-dot", "sm_90a")]
    fpjit("export", *PROGRAMS, *HINTS, *targets, "-o", "kernels.bundle")
    link()
    check_result(run("./a.out", "cpu", "kernels.bundle"))
    no_nvrtc = {"FPJIT_NVRTC": "/absent/libnvrtc.so"}
    check_result(run("./a.out", "cuda", "kernels.bundle", TEST_DRIVER_GPUS="90", **no_nvrtc))
    lacking = run("./a.out", "cuda", "kernels.bundle", TEST_DRIVER_GPUS="80", **no_nvrtc)
    assert "no target for sm_80, only x86-64-v3, aarch64" in lacking.stderr


@pytest.mark.skipif(not IS_X86, reason="it runs natively in the other tests")
def test_aarch64_picks_the_best_target_under_qemu(fpjit):
    fpjit("export", *PROGRAMS, *HINTS, "--target=aarch64", "--target=aarch64-dot", "-o", "kernels")
    compiler = "aarch64-linux-gnu-gcc"
    library = BUILD / "aarch64" / "runtime" / "libfpjit.so"
    link("kernels.o", "-DIS_LINKED", compiler=compiler, library=library)
    root = Path(run(compiler, "-print-file-name=libc.so.6").stdout.strip()).resolve().parents[1]
    for cpu, best in (("cortex-a53", "aarch64"), ("neoverse-n1", "aarch64-dot")):
        assert check_result(run("qemu-aarch64", "-cpu", cpu, "-L", root, "a.out", "cpu")) == best

    # That library's C compiler evaluates arguments in another order than ours.
    paths = [
        path for path in HERE.parents[1].glob("examples/*.fpir") if "output" in path.read_text()
    ]
    for name in ("if4", "q4_k", "nvfp4", "mx6"):
        paths.append(Path(f"{name}.fpir"))
        paths[-1].write_text(f"%x = input f32; %y = gemm %x, cast(%x, {name}).T; output %y")
    fpjit("export", *paths, "--target=aarch64", "-o", "more.bundle")
    link(compiler=compiler, library=library)
    done = run(
        "qemu-aarch64", "-L", root, "a.out", "cpu", "more.bundle", *map(Path.read_text, paths)
    )
    assert done.returncode == 0, done.stderr


def test_a_warm_cache_needs_no_llvm(fpjit):
    fpjit("export", *PROGRAMS, "--target", OWN_TARGET, "-o", "kernels")
    link()
    own = {"FPJIT_CACHE_DIR": str(Path("cache").resolve())}
    assert "libfpjit-llvm" in run("./a.out", "cpu", **own).stderr
    module = Path("runtime/libfpjit-llvm.so")
    module.symlink_to(BUILD / module.name)
    assert run("./a.out", "cpu", **own).stdout.split()[1] != "0"
    module.unlink()
    check_result(run("./a.out", "cpu", **own))


def test_a_missing_kernel_is_named(fpjit):
    fpjit("export", *PROGRAMS, "--target", OWN_TARGET, "--bundle", "-o", "kernels")
    link()
    refused = run("./a.out", "cpu", "kernels.bundle").stderr
    assert "not for these layouts" in refused
    assert "prepacked" in refused
    assert "absent.bundle: cannot open" in run("./a.out", "cpu", "absent.bundle").stderr


@pytest.mark.parametrize(
    ("words", "saying", "status"),
    [
        ((), "needs a --target", 2),
        (("--target=z80",), "z80", 1),
        (("--target=aarch64", "--target=x86-64-v3"), "architecture", 1),
        (("--target=aarch64", "--shape=z=1x1"), "z=1x1 names no input", 2),
        (("--target=aarch64", "--shape=x=1x64"), "'w' needs one too", 2),
        (("--target=aarch64", "--shape=x=1by2"), "expected a shape", 2),
        (("--target=aarch64", "--shape=x=1x64", "--shape=w=8x32"), "64", 1),
        (("--target=aarch64", "--prepacked=x"), "no product's second operand", 1),
    ],
)
def test_a_mistake_writes_nothing(fpjit, words, saying, status):
    fpjit.fails("export", "layer.fpir", *words, "-o", "kernels", saying=saying, status=status)
