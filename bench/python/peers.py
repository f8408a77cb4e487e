"""Casts of 2^24 values, ours beside ml_dtypes, PyTorch, torchao and gfloat.

usage: peers.py [FILTER]

Each side is called as its users call it, so both allocate their results. The two take turns, and
the ratio is of their medians. Both must give the same bytes.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version

import gfloat
import ml_dtypes
import numpy as np
import torch
from gfloat.formats import format_info_p3109
from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from turns import each_thread_count, print_heading, print_row, read_filter, take_turns

import fpjit

SIDE = 4096
# gfloat would take the whole budget, so it gets this part of the rows and its time is scaled up.
GFLOAT_SHARE = 16


@dataclass
class Contest:
    work: str
    peer: str
    ours: Callable
    theirs: Callable
    our_bytes: Callable  # From our result, the arrays that theirs must equal.
    share: int = 1


def as_bytes(array):
    if isinstance(array, torch.Tensor):
        return array.view(torch.uint8).numpy()
    return array.view(np.uint8)


def against_ml_dtypes(x, name):
    dtype, spec = getattr(ml_dtypes, name), f"{name}:overflow=ieee"
    return Contest(
        f"f32 to {name}",
        "ml_dtypes",
        lambda: fpjit.quantize(x, spec),
        lambda: [x.astype(dtype)],
        lambda q: [q.unpack()],
    )


def against_pytorch(x, name):
    return Contest(
        f"f32 to {name}",
        "PyTorch",
        lambda: fpjit.quantize(x, name),
        lambda: [x.to(getattr(torch, name))],
        lambda q: [q.codes],
    )


def against_torchao(x, source, spec, element):
    return Contest(
        f"{source} to {spec}",
        "torchao",
        lambda: fpjit.quantize(x, spec),
        lambda: to_mx(x, element, 32),
        lambda q: [q.scale_codes, q.unpack() if spec == "mxfp6" else q.codes],
    )


def against_gfloat(x):
    info, part = format_info_p3109(8, 4), x[: SIDE // GFLOAT_SHARE]
    return Contest(
        "f32 to binary8p4se",
        "gfloat",
        lambda: fpjit.quantize(x, "binary8p4se"),
        lambda: [gfloat.encode_ndarray(info, gfloat.round_ndarray(info, part)).astype(np.uint8)],
        lambda q: [q.codes[: len(part)]],
        GFLOAT_SHARE,
    )


def contests():
    x = np.random.default_rng(1).standard_normal((SIDE, SIDE), dtype=np.float32)
    tensor = torch.from_numpy(x)
    codes = tensor.to(torch.float8_e4m3fn)
    array = as_bytes(codes).view(ml_dtypes.float8_e4m3fn)
    decode = "float8_e4m3fn to f32"
    return [
        against_ml_dtypes(x, "float8_e4m3fn"),
        against_ml_dtypes(x, "float4_e2m1fn"),
        Contest(
            decode,
            "ml_dtypes",
            lambda: fpjit.dequantize(array),
            lambda: [array.astype(np.float32)],
            lambda y: [y],
        ),
        against_pytorch(tensor, "float8_e4m3fn"),
        against_pytorch(tensor, "float8_e5m2"),
        Contest(
            decode,
            "PyTorch",
            lambda: fpjit.dequantize(codes),
            lambda: [codes.float()],
            lambda y: [y],
        ),
        against_torchao(tensor, "f32", "mxfp8", torch.float8_e4m3fn),
        against_torchao(tensor.bfloat16(), "bf16", "mxfp8", torch.float8_e4m3fn),
        against_torchao(tensor, "f32", "mxfp6", DTYPE_FP6_E2M3),
        against_torchao(tensor, "f32", "mxfp4", torch.float4_e2m1fn_x2),
        Contest(
            "f32 to nvfp4_torchao",
            "torchao",
            lambda: fpjit.quantize(tensor, "nvfp4_torchao"),
            lambda: nvfp4_quantize(tensor, 16, per_tensor_amax_to_scale(tensor.abs().max())),
            lambda q: [q.scale_codes, q.codes],
        ),
        against_gfloat(x),
    ]


def check(contest, our_result, their_result):
    pairs = zip(contest.our_bytes(our_result), their_result, strict=True)
    if not all(np.array_equal(as_bytes(ours), as_bytes(theirs)) for ours, theirs in pairs):
        sys.exit(f"{contest.work}: our bytes differ from those of {contest.peer}")


def main(wanted):
    chosen = [c for c in contests() if wanted in f"{c.work} {c.peer}".lower()]
    if not chosen:
        return
    peers = (f"{name} {version(name)}" for name in ("ml_dtypes", "torch", "torchao", "gfloat"))
    print_heading(f"Casts of 2^24 values beside {', '.join(peers)}")
    for threads in each_thread_count():
        for contest in chosen:
            (ours, theirs), results = take_turns(contest.ours, contest.theirs)
            check(contest, *results)
            print_row(contest.work, contest.peer, threads, ours, theirs * contest.share)
    print(
        "ml_dtypes and gfloat always use one thread, and torchao is not compiled. "
        f"gfloat's time is {GFLOAT_SHARE} times that of 1/{GFLOAT_SHARE} of the values."
    )


if __name__ == "__main__":
    main(read_filter(__doc__))
