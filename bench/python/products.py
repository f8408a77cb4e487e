"""Our products beside PyTorch's quantized kernels for the CPU, on the same codes and scales.

usage: products.py [FILTER]

Both sides allocate their results. Narrow products go through 256 MB of copies of the weights, so
that none is in cache. Each result is held against the product of the decoded operands in f64.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from turns import each_thread_count, print_heading, print_row, read_filter, take_turns

import fpjit

SQUARE_SIDE, WEIGHT_SIDE, COLD_BYTES, GROUP = 2048, 4096, 256 << 20, 32
MOST_ERROR = {torch.int32: 0, torch.float32: 1e-5, torch.bfloat16: 1e-2}


@dataclass
class Contest:
    a: torch.Tensor | fpjit.QTensor
    copies: list  # Of the weights, N x K.
    to: torch.dtype
    theirs: list[Callable]  # One call for each copy.

    def calls(self):
        """Ours and theirs. Each takes the next copy of the weights."""
        copies, theirs = cycle(self.copies), cycle(self.theirs)
        return lambda: fpjit.matmul(self.a, next(copies).T, to=self.to), lambda: next(theirs)()


def scaled_mm():
    a, w = (fpjit.quantize(torch.randn(2 * [SQUARE_SIDE]), "e4m3:block=tensor") for _ in range(2))
    operands = a.to_torch(), w.to_torch().T, a.scales.squeeze(), w.scales.squeeze()
    call = partial(torch._scaled_mm, *operands, out_dtype=torch.float32)
    return Contest(a, [w], torch.float32, [call])


def int_mm():
    # At the full side it takes over 10 s a call on AVX2.
    a, w = torch.randint(-128, 128, (2, SQUARE_SIDE // 2, SQUARE_SIDE // 2), dtype=torch.int8)
    return Contest(a, [w], torch.int32, [partial(torch._int_mm, a, w.T)])


def narrow_operands(rows, dtype, spec):
    name = str(dtype).removeprefix("torch.")
    w = fpjit.quantize(torch.randn(WEIGHT_SIDE, WEIGHT_SIDE), f"{spec},scale={name}")
    copies = [
        fpjit.QTensor(w.spec, w.shape, w.codes.clone(), scales=w.scales)
        for _ in range(COLD_BYTES // w.codes.numel())
    ]
    return torch.randn(rows, WEIGHT_SIDE).to(dtype), copies, w.scales.to(dtype)


def int8_weights(rows, dtype):
    x, copies, scales = narrow_operands(rows, dtype, "int8:block=row")
    kernel = torch._weight_int8pack_mm
    calls = [partial(kernel, x, w.to_torch().clone(), scales.flatten()) for w in copies]
    return Contest(x, copies, dtype, calls)


def int4_weights(rows, dtype):
    x, copies, scales = narrow_operands(rows, dtype, f"int4:block={GROUP}")
    # Its codes have an offset of 8 in place of a sign, and each scale comes with an addend.
    packed = torch._convert_weight_to_int4pack_for_cpu(copies[0].unpack().int() ^ 8, 1)
    pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1)
    kernel = torch._weight_int4pack_mm_for_cpu
    calls = [partial(kernel, x, packed.clone(), GROUP, pairs.clone()) for _ in copies]
    return Contest(x, copies, dtype, calls)


def all_rows():
    yield "2048^3, e4m3 x e4m3.T", "_scaled_mm", scaled_mm
    yield "1024^3, int8 x int8.T", "_int_mm", int_mm
    for rows in (1, 16):
        for name, dtype in {"f32": torch.float32, "bf16": torch.bfloat16}.items():
            work = f"M={rows}, {name} x"
            yield (
                f"{work} int8:block=row.T",
                "_weight_int8pack_mm",
                partial(int8_weights, rows, dtype),
            )
            yield (
                f"{work} int4:block={GROUP}.T",
                "_weight_int4pack_mm_for_cpu",
                partial(int4_weights, rows, dtype),
            )


def check(contest, work, peer, results):
    a, w = (fpjit.dequantize(x, dtype=torch.float64) for x in (contest.a, contest.copies[0]))
    exact = a @ w.T
    ours, theirs = (float((result - exact).norm() / exact.norm()) for result in results)
    if not ours <= MOST_ERROR[contest.to]:
        sys.exit(f"{work}: our relative RMS error is {ours:.2g}")
    if not theirs <= MOST_ERROR[contest.to]:
        print(f"    the relative RMS error of {peer} is {theirs:.2g}, and ours {ours:.2g}")


def main(wanted):
    chosen = [row for row in all_rows() if wanted in f"{row[0]} PyTorch {row[1]}".lower()]
    if not chosen:
        return
    torch.manual_seed(1)
    print_heading(f"Products beside PyTorch {torch.__version__}; N = K = 4096 where M is given")
    for threads in each_thread_count():
        for work, peer, make in chosen:
            contest = make()
            medians, results = take_turns(*contest.calls())
            print_row(work, peer, threads, *medians)
            check(contest, work, peer, results)


if __name__ == "__main__":
    main(read_filter(__doc__))
