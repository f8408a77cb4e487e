"""Fuzzes each reader from a few sound inputs, and from every input that once failed.

usage: run.py FUZZER [SECONDS [READER...]]

With no time it makes a fixed number of seeded runs. A failing input is kept beside the fuzzer;
once it is mended, move it to findings/READER/.
"""

import io
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "cli"))
import samples  # noqa: E402

STORED = HERE.parent / "compatibility" / "stored"
SEEDED_RUNS = 20000
SPECS = (
    "e3m1:bias=5,nan=fnuz,round=stochastic,rbits=4,overflow=saturate,subnormals=no",
    "e2m2:block=16x2,scale=(ue5m3:bias=20),tensor_scale=yes,peak=(6,4),rotate=8",
    "uint4:block=row,rule=minmax,min_scale=1e-3,reciprocal=yes,zeros=yes",
    "table:values=(-1,0x1p-3,2.5)",
    "binary8p3se",
    "nvfp4_torchao",
)


def npy_bytes(array: np.ndarray, version: int) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version=(version, 0))
    return file.getvalue()


def checkpoint_bytes(config: dict, tensors: dict) -> bytes:
    file = save(tensors)
    end = 8 + int.from_bytes(file[:8], "little")
    return b"\0".join([json.dumps(config).encode(), file[8:end], file[end:]])


def contents(folder: Path, pattern: str) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.glob(pattern))]


def exported(program: str) -> bytes:
    """A bundle for this architecture, by the command in $FPJIT_BUILD."""
    command = Path(os.environ["FPJIT_BUILD"], "fpjit")
    target = {"x86_64": "x86-64-v3"}.get(platform.machine(), "aarch64")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "seed.bundle")
        words = [command, "export", "-", "--target", target, "-o", path]
        subprocess.run(words, input=program.encode(), check=True, stdout=subprocess.DEVNULL)
        return path.read_bytes()


def object_of(bundle: bytes) -> bytes:
    """Its one kernel, with the table named as the reader expects."""
    named = re.sub(rb"fpjit_[0-9a-f]{32}", b"table".ljust(38, b"\0"), bundle)
    return named[named.index(b"\x7fELF") :]


def sound_inputs() -> dict[str, list[bytes]]:
    x = np.arange(6).reshape(2, 3)
    arrays = (x.astype("<f4"), np.asfortranarray(x.astype(">f2")), np.zeros((), "V2"))
    formats = contents(HERE.parents[1] / "formats", "[iml]*[04b].fpir")
    programs = [
        text + b"%x = input f32\n%y = %x / block_sum(%x, row)\noutput %y" for text in formats
    ]
    bundles = [
        exported(f"%x = input f32; %y = {line}; output %y")
        for line in ("gemm %x, %x", "cast %x to nf4")
    ]
    return {
        "spec": [spec.encode() for spec in SPECS] + formats,
        "ir": contents(HERE.parents[1] / "examples", "*.fpir")
        + contents(STORED, "*.fpir")
        + programs,
        "safetensors": [save({"x": arrays[0], "ids": x}), *contents(STORED, "quantized*")],
        "npy": [npy_bytes(array, 1 + i) for i, array in enumerate(arrays)],
        "gguf": [samples.gguf_bytes(samples.GGUF_TENSORS)],
        "layouts": [checkpoint_bytes(*each) for each in samples.CHECKPOINTS.values()],
        "cache": [b"fpjit-o1" + (4).to_bytes(8, "little") + bytes(16) + b"\x7fELF"],
        "object": [object_of(bundle) for bundle in bundles],
        "bundle": bundles,
        "tuning": contents(STORED, "tuning*"),
        "scaling": contents(STORED, "scaling*"),
    }


def fuzz(fuzzer: Path, reader: str, inputs: list[bytes], seconds: int) -> bool:
    effort = [f"-max_total_time={seconds}"] if seconds else [f"-runs={SEEDED_RUNS}", "-seed=1"]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for number, data in enumerate(inputs + contents(HERE / "findings" / reader, "*")):
            (corpus / str(number)).write_bytes(data)
        done = subprocess.run(
            [fuzzer, *effort, "-timeout=20", f"-artifact_prefix={fuzzer.parent}/{reader}-", corpus],
            cwd=scratch,
            env=os.environ | {"FUZZ_READER": reader},
            stderr=subprocess.PIPE,
        )
    lines = done.stderr.decode(errors="replace").splitlines()
    print(f"{reader}:", "\n".join(lines[-60:] if done.returncode else lines[-1:]), flush=True)
    return done.returncode == 0


def main(fuzzer: str, seconds: str = "0", *readers: str) -> int:
    inputs = sound_inputs()
    if unknown := set(readers) - set(inputs):
        sys.exit(f"{unknown.pop()} is no reader; the choices are {', '.join(inputs)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [
            pool.submit(fuzz, Path(fuzzer).resolve(), reader, inputs[reader], int(seconds))
            for reader in readers or inputs
        ]
    return int(not all(run.result() for run in runs))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
