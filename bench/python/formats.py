"""Prints a table of the shipped formats on the weights of a model's layers."""

import ctypes
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import fpjit
from fpjit._c import DIRECTORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT_IN = ["mxfp4", "nvfp4", "nf4"]
# Those whose encoders search, by their numbers in ggml.h.
GGML_TYPES = {
    "q2_k": 10,
    "q3_k": 11,
    "q4_k": 12,
    "q5_k": 13,
    "q6_k": 14,
    "iq4_nl": 20,
    "iq4_xs": 23,
}
WITNESS = "model.layers.7.mlp.down_proj.weight"
SUPERBLOCK, ROUNDS = 256, 5


def load_weights() -> dict[str, Any]:
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        names = [name for name in file.keys() if name.endswith("proj.weight")]  # noqa: SIM118
        return {name: file.get_tensor(name).float().numpy() for name in names}


def through_ggml(library: ctypes.CDLL, name: str, x: Any) -> Any:
    codes, values = np.empty(x.size, np.uint8), np.empty_like(x)
    wide, pointer = ctypes.c_int64, ctypes.c_void_p
    buffers = pointer(x.ctypes.data), pointer(codes.ctypes.data)
    library.ggml_quantize_chunk(GGML_TYPES[name], *buffers, wide(0), *map(wide, x.shape), None)
    decode = getattr(library, "dequantize_row_" + name.replace("_k", "_K"))
    decode(buffers[1], pointer(values.ctypes.data), wide(x.size))
    return values


def relative_error(round_trip: Callable[[Any], Any], weights: list[Any]) -> float:
    lost = sum(np.square(round_trip(w) - w).sum(dtype=np.float64) for w in weights)
    return float(np.sqrt(lost / sum(np.square(w).sum(dtype=np.float64) for w in weights)))


def median_seconds(call: Callable[[], object], rounds: int = ROUNDS) -> float:
    marks = [time.perf_counter()]
    for _ in range(rounds):
        call()
        marks.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(marks))


def print_format(spec: str, weights: list[Any]) -> None:
    count = sum(w.size for w in weights)
    error = relative_error(lambda w: fpjit.simulate(w, spec), weights)
    tensors = [fpjit.quantize(w, spec) for w in weights]
    prepacked = [fpjit.prepack(q.T) for q in tensors]
    outputs = {w.shape: np.empty_like(w) for w in weights}
    pairs = list(zip(weights, tensors, prepacked, strict=True))
    encode = median_seconds(lambda: [fpjit.quantize(w, spec, out=q) for w, q, _ in pairs], 3)
    decode = median_seconds(lambda: [fpjit.dequantize(q, out=outputs[q.shape]) for q in tensors])
    token = median_seconds(
        lambda: [fpjit.matmul(w[:1], b, quantize_a="int8:block=32") for w, _, b in pairs]
    )
    bits = 8 * sum(q.nbytes for q in tensors) / count
    print(
        f"| `{spec}` | {bits:.2f} | {error:.2%} | {count / encode / 1e6:.0f} "
        f"| {count / decode / 1e6:.0f} | {1e3 * token:.1f} |",
        flush=True,
    )


def print_beside_ggml(library: ctypes.CDLL, weights: dict[str, Any]) -> None:
    """ggml takes only rows of whole superblocks."""
    whole = [w for w in weights.values() if w.shape[1] % SUPERBLOCK == 0]
    print("\n| Format | Our error | ggml's | ggml's RMS error on the tests' sample |")
    for name in GGML_TYPES:
        theirs = functools.partial(through_ggml, library, name)
        ours = relative_error(functools.partial(fpjit.simulate, spec=name), whole)
        sample = weights[WITNESS][:256]
        rms = np.sqrt(np.mean(np.square(theirs(sample) - sample, dtype=np.float64)))
        print(f"| `{name}` | {ours:.3%} | {relative_error(theirs, whole):.3%} | {rms:.6g} |")


def shipped_names() -> list[str]:
    listing = subprocess.check_output([DIRECTORY / "fpjit", "info", "--list"], text=True)
    return [line.split()[0] for line in listing.splitlines()[1:]]


if __name__ == "__main__":
    fpjit.set_num_threads(1)
    layers = load_weights()
    print("| Format | Bits | Error | Encode | Decode | One token |")
    for each in sys.argv[2:] or BUILT_IN + shipped_names():
        print_format(each, list(layers.values()))
    print_beside_ggml(ctypes.CDLL(sys.argv[1]), layers)
