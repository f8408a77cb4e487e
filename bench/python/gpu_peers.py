"""fpjit beside Humming, torchao and PyTorch's scaled product on a GPU, as Python's users call them.

usage: gpu_peers.py [ROW]

With no ROW it lists the rows. Each call is captured into a CUDA graph, so that Python's own time
counts for nobody, and is timed by events from a cold L2 cache. The default schedules are used.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
IS_TRIAL = "TEST_NVRTC_REAL" in os.environ
SHRINKAGE, ROUNDS, COLD_BYTES = (64, 1, 1) if IS_TRIAL else (1, 30, 256 << 20)

Work = Callable[[], object]
# Only the listing of rows must be quick, so the libraries are imported where they are used.
Tensor = Any


def our_product(a: str, b: str, x: Tensor, w: Tensor, **options: str) -> Work:
    import fpjit

    left, right = x if a == "bf16" else fpjit.quantize(x, a), fpjit.quantize(w, b).T
    taken = fpjit.prepack(right) if len(x) <= 16 else right
    return lambda: fpjit.matmul(left, taken, to="bf16", **options)


def our_cast(spec: str, x: Tensor, _: Tensor) -> Work:
    import fpjit

    return lambda: fpjit.quantize(x, spec)


def humming_product(config: dict[str, Any], x: Tensor, w: Tensor) -> Work:
    from humming.layer import HummingLayer

    layer = HummingLayer(*w.shape, weight_config=config, torch_dtype=x.dtype).to(x.device)
    layer.load_from_unquantized(w)
    layer.transform()
    return lambda: layer(x)


def torchao_product(x: Tensor, w: Tensor) -> Work:
    import torch
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    layer = torch.nn.Linear(*reversed(w.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(w, requires_grad=False)
    quantize_(layer, Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d"))
    return lambda: layer(x)


def torchao_cast(element: str, x: Tensor, _: Tensor) -> Work:
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    compiled = torch.compile(to_mx)
    return lambda: compiled(x, getattr(torch, element), 32)


def scaled_product(x: Tensor, w: Tensor) -> Work:
    import torch

    a, b = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn)
    (m, k), n = x.shape, len(w)
    # Both grids of scales must be stored by columns.
    scales = [
        torch.ones(shape, device=x.device).T for shape in ((k // 128, m), (n // 128, k // 128))
    ]
    return lambda: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16)


FEW, MANY, CAST = (16, 8192, 28672), (2048, 8192, 8192), (16384, 16384, 64)
MX = {"group_size": 32, "scale_dtype": "float8e8m0"}
WEIGHTS = {
    "mxfp4": {"dtype": "float4e2m1"} | MX,
    "int4:block=128": {"dtype": "int4", "group_size": 128},
    "mxfp6_e3m2": {"dtype": "float6e3m2"} | MX,
    "mxfp8": {"dtype": "float8e4m3"} | MX,
}
FP8 = ("e4m3:block=128", "e4m3:block=128x128")
# The work, M x K x N, how we do it, the peer's package, and how the peer does it.
ROWS = [
    *(
        (
            f"bf16 x {b}",
            shape,
            partial(our_product, "bf16", b),
            "humming",
            partial(humming_product, config),
        )
        for shape in (FEW, MANY)
        for b, config in WEIGHTS.items()
    ),
    (
        "bf16 x int4:block=128",
        FEW,
        partial(our_product, "bf16", "int4:block=128"),
        "torchao",
        torchao_product,
    ),
    (
        "cast to mxfp8",
        CAST,
        partial(our_cast, "mxfp8"),
        "torchao",
        partial(torchao_cast, "float8_e4m3fn"),
    ),
    (
        "cast to mxfp4",
        CAST,
        partial(our_cast, "mxfp4"),
        "torchao",
        partial(torchao_cast, "float4_e2m1fn_x2"),
    ),
    (
        "scaled FP8, fast",
        (4096, 16384, 7168),
        partial(our_product, *FP8, acc="fast"),
        "torch",
        scaled_product,
    ),
]
LABELLED = {f"{work}, M = {row[0][0]}, beside {row[2]}": row for work, *row in ROWS}


def seconds_of(replay: Work, ballast: Tensor) -> float:
    import torch

    ballast.sum()
    if IS_TRIAL:
        start = time.perf_counter()
        replay()
        return time.perf_counter() - start
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    replay()
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1e3


def measure(label: str) -> str:
    shape, ours, package, theirs = LABELLED[label]
    if not find_spec(package):
        return f"not run: {package} is not installed"
    sys.path[:0] = [str(ROOT / "python"), str(ROOT / "tests/gpu")]
    import torch
    from torch_gpu import gpu

    m, k, n = (max(size // SHRINKAGE, 1) for size in shape)
    x, w = (torch.randn(rows, k, device=gpu.device).bfloat16() for rows in (m, n))
    ballast = torch.zeros(COLD_BYTES, dtype=torch.uint8, device=gpu.device)
    with torch.no_grad():
        works = [ours(x, w), theirs(x, w)]
        for work in works:
            work()
        replays = [gpu.capture(work)[1] for work in works]
    rounds = [[seconds_of(replay, ballast) for replay in replays] for _ in range(ROUNDS)]
    our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
    note = " (emulated: times mean nothing)" * IS_TRIAL
    times = f"{1e3 * our_time:8.3f} ms, theirs {1e3 * their_time:8.3f} ms"
    return f"{times}: {their_time / our_time:.2f} x{note}"


if __name__ == "__main__":
    print(f"{sys.argv[1]:52} {measure(sys.argv[1])}" if sys.argv[1:] else "\n".join(LABELLED))
