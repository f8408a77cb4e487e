"""Other tools' checkpoints: decoding beside their packages, quantizing beside llama.cpp, and how
time and memory grow with a model's size. Files are in the page cache, and kernels in theirs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.numpy import save_file
from safetensors.torch import load_file

import fpjit
from fpjit import _c

FPJIT = _c.DIRECTORY / "fpjit"
COMPRESSED = "--layout=compressed-tensors"


def command(*words: object) -> None:
    subprocess.run([FPJIT, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def in_turns(*calls: Callable[[], object], rounds: int = 3) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def row(title: str, ours: float, theirs: float, target: float) -> None:
    verdict = "met" if theirs / ours >= target else "MISSED"
    print(f"{title:52} {ours:7.3f} s {theirs:7.3f} s {theirs / ours:6.1f} x  {verdict}", flush=True)


def write_weights(path: Path, layers: int, rows: int, columns: int) -> None:
    """As a GGUF file, and as a folder of the same name without the suffix."""
    w = np.random.default_rng(0).standard_normal((rows, columns), np.float32).astype(np.float16)
    tensors = {f"blk.{i}.ffn_up.weight": w for i in range(layers)}
    writer = gguf.GGUFWriter(path, "llama")
    for name, x in tensors.items():
        writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    path.with_suffix("").mkdir()
    save_file(tensors, path.with_suffix("") / "model.safetensors")


def decode_ours(path: Path, **options: str) -> None:
    for x in fpjit.load(path).values():
        if isinstance(x, fpjit.QTensor):
            fpjit.dequantize(x, **options)


def decode_gguf(tensors: list[gguf.ReaderTensor]) -> None:
    for tensor in tensors:
        if tensor.data.dtype == np.uint8:
            gguf.quants.dequantize(tensor.data, tensor.tensor_type)


def decode_compressed(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    layers: dict[str, dict[str, object]] = {}
    for name, x in load_file(folder / "model.safetensors").items():
        module, _, leaf = name.rpartition(".")
        layers.setdefault(module, {})[leaf] = x
    for state in (state for state in layers.values() if "weight_scale" in state):
        BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)


def decode(work: Path) -> None:
    """From the file to each weight's values, in new arrays of the dtype that the package gives.

    gguf takes seconds to parse a vocabulary, which is left out of its time.
    """
    import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.

    model = llama_cpp.download("SmolLM2-135M")
    llama_cpp.write_gguf(model, work / "SmolLM2-135M.gguf")
    write_weights(work / "4096x4096.gguf", 8, 4096, 4096)
    for name, folder in (("SmolLM2-135M", model), ("4096x4096", work / "4096x4096")):
        for spec in ("q4_0", "q8_0", "q4_k", "q6_k", "iq4_nl"):
            path = work / f"{name}-{spec}.gguf"
            command("quantize", work / f"{name}.gguf", path, "--to", spec, "--fallback=q5_0")
            theirs = partial(decode_gguf, gguf.GGUFReader(path).tensors)
            row(f"decode {name} in {spec}: gguf", *in_turns(partial(decode_ours, path), theirs), 10)
        for spec in ("nvfp4", "mxfp4", "int4:block=64,scale=bf16", "e4m3:block=row,scale=bf16"):
            path = work / f"{name}-{spec}"
            command("quantize", folder, path, "--to", spec, COMPRESSED)
            calls = partial(decode_ours, path, dtype="bfloat16"), partial(decode_compressed, path)
            row(f"decode {name} in {spec.split(':')[0]}: compressed-tensors", *in_turns(*calls), 10)


def quantize(work: Path) -> None:
    """Whole commands. Ours also measures each tensor's error, and waits for the disk."""
    llama_cpp.write_gguf(llama_cpp.download("SmolLM2-135M"), half := work / "f16.gguf")
    ours, theirs = work / "ours.gguf", work / "theirs.gguf"
    for spec, name in (("q4_0", "Q4_0"), ("q4_k", "Q4_K_S")):
        words = "quantize", half, ours, "--to", spec, "--fallback=q5_0"
        times = in_turns(
            lambda w=words: command(*w), lambda n=name: llama_cpp.quantize(half, theirs, n)
        )
        row(f"quantize SmolLM2-135M to {spec}, beside llama.cpp", *times, 1)
        found = [llama_cpp.perplexity(path, 40) for path in (ours, theirs)]
        print(f"  perplexity {found[0]:.3f}, and {found[1]:.3f} from llama.cpp's quantizer")


def measure(*words: object) -> tuple[float, float]:
    """Its seconds, and its most resident megabytes."""
    timed = ["/usr/bin/time", "-f", "%e %M", FPJIT, *map(str, words)]
    printed = subprocess.run(timed, check=True, capture_output=True, text=True).stderr.split()
    return float(printed[-2]), int(printed[-1]) / 1000


def growth(work: Path) -> None:
    print("For tensors of 34 MB as f16, and 67 MB as f32:")
    for layers in (8, 8, 80):
        (folder := work / "growth").mkdir()
        write_weights(folder / "w.gguf", layers, 4096, 4096)
        os.sync()
        for name, source, target, *options in (
            ("quantize", "w.gguf", "q.gguf", "--to=q4_0"),
            ("dequantize", "q.gguf", "d.safetensors"),
            ("quantize", "w", "q", "--to=int4:block=128", COMPRESSED),
            ("convert", "q", "own", "--layout=fpjit"),
        ):
            seconds, megabytes = measure(name, folder / source, folder / target, *options)
            print(
                f"  {layers:2} tensors: {name} {source} {target:14}"
                f" {seconds:6.2f} s {megabytes:5.0f} MB"
            )
        shutil.rmtree(folder)


def main(*asked: str) -> None:
    parts = {"decode": decode, "quantize": quantize, "growth": growth}
    if unknown := {*asked} - {*parts}:
        sys.exit(f"{unknown.pop()} is no part; the choices are {', '.join(parts)}")
    print(f"{'':52} {'fpjit':>9} {'peer':>9}")
    for name in asked or parts:
        with tempfile.TemporaryDirectory() as work:
            parts[name](Path(work))


if __name__ == "__main__":
    main(*sys.argv[1:])
