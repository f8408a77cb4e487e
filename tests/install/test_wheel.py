"""The package, in a new environment that has nothing else but NumPy."""

import re
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np

PIP = (sys.executable, "-m", "pip")
PROGRAM = """
import pathlib, fpjit
print(pathlib.Path(fpjit.__file__).with_name("py.typed").exists())
fpjit.save("q.safetensors", {"q": fpjit.quantize([[0.3, 2.2]], "e2m1")})
print(fpjit.matmul([1], fpjit.load("q.safetensors")["q"]).sum())
"""


def run_the_main_job(run, wheel, folder):
    venv.create(folder / "venv", symlinks=True)
    programs = folder / "venv" / "bin"
    run(*PIP, "--python", programs / "python", "install", "--no-deps", "--no-index", wheel)
    [packages] = folder.glob("venv/lib/python*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)

    outside = {"cwd": folder, "env": {"PATH": str(programs), "HOME": str(folder)}}
    assert run("python", "-c", PROGRAM, **outside).split() == ["True", "2.5"]
    assert run("fpjit", "cast", "e2m1", "0.3", **outside).split()[-1] == "0.5"
    return packages / "fpjit"


def test_a_wheel_from_git_is_whole_and_needs_only_the_c_library(run, repository, tmp_path):
    options = ("--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", tmp_path)
    run(*PIP, "wheel", *options, f"git+file://{repository}")
    [wheel] = tmp_path.glob("fpjit-*-py3-none-linux_*.whl")

    names = zipfile.ZipFile(wheel).namelist()
    modules = {
        str(path.relative_to(repository / "python")) for path in repository.glob("python/**/*.py")
    }
    assert "fpjit/torch/__init__.py" in modules and modules <= set(names)
    notices = {name.partition("/licenses/")[2] for name in names}
    assert notices >= {"LICENSE", "NOTICE"} | {
        f"third-party/{name}.txt" for name in ("llvm", "zlib", "zstd", "xxhash", "jansson")
    }

    package = run_the_main_job(run, wheel, tmp_path)
    binaries = [package / "fpjit", *package.glob("*.so")]
    needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", run("readelf", "--dynamic", *binaries)))
    assert len(binaries) == 4
    assert {name for name in needed if not name.startswith("ld-linux")} <= {
        "libc", "libm", "libdl", "libpthread", "libfpjit"
    }  # fmt: skip
