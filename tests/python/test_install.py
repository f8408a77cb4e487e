"""Builds the wheel, and uses it in a new environment that has nothing else but NumPy."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ["FPJIT_BUILD"])

PROGRAM = """
import pathlib, fpjit
print(pathlib.Path(fpjit.__file__).with_name("py.typed").exists())
fpjit.save("q.safetensors", {"q": fpjit.quantize(0.3, "e2m1")})
print(fpjit.dequantize(fpjit.load("q.safetensors")["q"]))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_holds_the_package_and_the_command(tmp_path):
    pip = [sys.executable, "-m", "pip"]
    # The build directory is kept, so that only the first run compiles everything.
    options = [
        "--no-deps",
        "--no-build-isolation",
        f"--config-settings=build-dir={BUILD / 'wheel'}",
    ]
    run(*pip, "wheel", *options, "--wheel-dir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("fpjit-*-py3-none-linux_*.whl")

    modules = {f"fpjit/torch/{path.name}" for path in ROOT.glob("python/fpjit/torch/*.py")}
    assert modules and modules <= set(zipfile.ZipFile(wheel).namelist())

    venv.create(tmp_path / "venv", symlinks=True)
    programs = tmp_path / "venv" / "bin"
    run(*pip, "--python", programs / "python", "install", "--no-deps", "--no-index", wheel)
    [packages] = tmp_path.glob("venv/lib/python*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)

    outside = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path)}}
    assert run("python", "-c", PROGRAM, **outside).split() == ["True", "0.5"]
    assert run("fpjit", "cast", "e2m1", "0.3", **outside).split()[-1] == "0.5"
