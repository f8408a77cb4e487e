"""The package, in a new environment that has nothing else but NumPy."""

import os
import re
import subprocess
import sys
import tempfile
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
    ranked = subprocess.run(["fpjit", "rank", "gpt2"], capture_output=True, text=True, **outside)
    assert re.search(r"needs torch, which .*venv/bin/python3 lacks.*fpjit\[models\]", ranked.stderr)
    # The other commands start no Python, wherever they are linked from.
    (programs / "python").unlink()
    (folder / "link").symlink_to(programs / "fpjit")
    for command in ("fpjit", "./link"):
        assert run(command, "cast", "e2m1", "0.3", **outside).split()[-1] == "0.5"
    return packages / "fpjit"


def test_a_wheel_from_git_is_whole_and_needs_only_the_c_library(run, repository, tmp_path):
    options = ("--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", tmp_path)
    with_patchelf = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # With the same paths as the checkout's build, ccache already has most objects.
    cached = {"CCACHE_BASEDIR": tempfile.gettempdir(), "SKBUILD_BUILD_DIR": "build"}
    run(*PIP, "wheel", *options, f"git+file://{repository}", env=with_patchelf | cached)
    [wheel] = tmp_path.glob("fpjit-*-py3-none-manylinux_2_*.whl")

    names = zipfile.ZipFile(wheel).namelist()
    modules = {
        str(path.relative_to(repository / "python")) for path in repository.glob("python/**/*.py")
    }
    assert "fpjit/torch/__init__.py" in modules and modules <= set(names)
    notices = {name.partition("/licenses/")[2] for name in names}
    assert notices >= {"LICENSE", "NOTICE"} | {
        f"third-party/{name}.txt" for name in ("llvm", "zlib", "zstd", "xxhash", "jansson", "pcre2")
    }

    package = run_the_main_job(run, wheel, tmp_path)
    binaries = [package / "fpjit", *package.glob("*.so")]
    needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", run("readelf", "--dynamic", *binaries)))
    assert len(binaries) == 4
    versions = re.findall(r"GLIBC_2\.(\d+)", run("readelf", "--version-info", *binaries))
    assert max(map(int, versions)) <= int(re.search(r"manylinux_2_(\d+)", wheel.name)[1])
    assert {name for name in needed if not name.startswith("ld-linux")} <= {
        "libc", "libm", "libdl", "libpthread", "libfpjit"
    }  # fmt: skip
