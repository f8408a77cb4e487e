"""Packs what `./dev gpu` needs on a machine that can neither build fpjit nor reach a network.

usage: bundle.py BUILD_DIRECTORY BUNDLE
"""

import hashlib
import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILT = (
    "fpjit",
    "fpjit-conform",
    "fpjit-gpu-bench",
    "fpjit-tests",
    "libfpjit.so",
    "libfpjit-files.so",
    "libfpjit-llvm.so",
)
# These must be the machine's own.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|pthread|rt|resolv|gcc_s|stdc\+\+))\.so")


def source_digest() -> str:
    """Changes with any file that the bundle's programs are built from."""
    digest = hashlib.sha256()
    for directory in ("include", "src", "formats", "templates", "tests", "bench"):
        for path in sorted((ROOT / directory).rglob("*")):
            if path.suffix in (".c", ".h", ".cu"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def libraries_of(program: Path) -> dict[str, Path]:
    listing = subprocess.check_output(["ldd", program], text=True)
    found = re.findall(r"(\S+) => (.+) \(0x", listing)
    return {name: Path(path) for name, path in found if not SYSTEM_LIBRARY.match(name)}


def pack(build: Path, bundle: Path) -> None:
    files = {name: build / name for name in BUILT}
    for name in BUILT:
        files |= libraries_of(build / name)
    partial = bundle.with_suffix(".partial")
    with tarfile.open(partial, "w:gz", compresslevel=6, dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, f"fpjit/{name}")
        # The tests run in fpjit/, so they find their data where they do in a checkout.
        data = ROOT.parent / "shared" / "data"
        if data.is_dir():
            archive.add(data, "shared/data")
        digest = source_digest().encode()
        entry = tarfile.TarInfo("fpjit/sources.sha256")
        entry.size = len(digest)
        archive.addfile(entry, io.BytesIO(digest))
    partial.replace(bundle)
    print(f"{bundle}: {bundle.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    pack(Path(sys.argv[1]), Path(sys.argv[2]))
