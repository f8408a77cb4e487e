"""The examples, built outside the checkout in each way that a C project can take fpjit."""

import os
import re
import shutil
from pathlib import Path

import pytest

BUILD = Path(os.environ["FPJIT_BUILD"])
FIRST_RESULT = "0.90625 -4\n"


@pytest.fixture
def outside(tmp_path):
    return {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}}


@pytest.fixture(scope="module")
def prefix(run, tmp_path_factory):
    """It is moved after the installation, as a packager would."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "staged")
    return Path(shutil.move(folder / "staged", folder / "moved"))


def build_and_run_examples(run, repository, outside, setting):
    run("cmake", "-S", repository / "examples", "-B", "built", "-G", "Ninja", setting, **outside)
    run("cmake", "--build", "built", "--target", "example-quantize", "example-runtime", **outside)
    assert run("built/example-quantize", **outside) == FIRST_RESULT
    printed = run("built/example-runtime", **outside)
    assert 0 < float(re.search(r"relative error: (\S+)", printed)[1]) < 0.06
    assert int(re.search(r"own threads: (\d+)", printed)[1]) > 0


def test_the_installed_package(run, repository, outside, prefix):
    build_and_run_examples(run, repository, outside, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert "[libfpjit.so.0]" in run("readelf", "--dynamic", "built/example-quantize", **outside)
    assert run(prefix / "bin" / "fpjit", "cast", "e2m1", "0.3", **outside).split()[-1] == "0.5"
    assert (prefix / "share" / "doc" / "fpjit" / "third-party" / "llvm.txt").is_file()


def test_pkg_config(run, repository, outside, prefix):
    [folder] = prefix.glob("**/pkgconfig")
    outside["env"] |= {"PKG_CONFIG_PATH": str(folder), "LD_LIBRARY_PATH": str(folder.parent)}
    flags = run("pkg-config", "--cflags", "--libs", "fpjit-files", **outside).split()
    run("cc", repository / "examples" / "quantize.c", *flags, **outside)
    assert run("./a.out", **outside) == FIRST_RESULT


def test_the_headers_are_plain_c_and_cpp(run, outside, prefix):
    for compiler, language, standard in (("cc", "c", "c99"), ("c++", "c++", "c++11")):
        strict = ("-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-std={standard}")
        run(compiler, *strict, "-x", language, prefix / "include" / "fpjit_sweep.h", **outside)


def test_fetch_content(run, repository, outside):
    build_and_run_examples(run, repository, outside, f"-DFPJIT_GIT_URL=file://{repository}")


def test_the_runtime_alone_needs_neither_llvm_nor_cpp(run, repository, outside):
    run(
        "cmake", "-S", repository, "-B", ".", "-G", "Ninja", "-DFPJIT_BUILD_COMPILER=OFF", **outside
    )
    commands = run("ninja", "-t", "commands", "fpjit", **outside)
    assert "libfpjit.so" in commands
    assert not re.search(
        r"LLVM_CONFIG|CXX_COMPILER", (outside["cwd"] / "CMakeCache.txt").read_text()
    )
