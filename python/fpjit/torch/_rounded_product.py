"""One product of a recipe, as a PyTorch op: a times the transpose of b, each rounded by rows."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._casts import dequantize, quantize, simulate
from .._matmul import matmul
from ._arguments import seed_value
from ._history import find_history
from ._threads import hosted


class Side(NamedTuple):
    """How an operand is rounded. The handle is that of a scaling state's History."""

    spec: str | None
    seed: Tensor | None
    handle: Tensor | None


@lru_cache(64)
def signed_hadamard(length: int, seed: int) -> Any:
    """Sylvester's orthonormal matrix. Row i changes sign if draw i of the seed rounds 1/2 up."""
    signs = 1 - 2 * simulate(np.full(length, 0.5), "int2:round=stochastic", seed=seed)
    matrix = np.ones((1, 1))
    while len(matrix) < length:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return signs[:, None] * matrix / np.sqrt(length)


def transformed(x: Tensor, length: int, seed: int) -> Tensor:
    """Zeros fill the last run, and add nothing to the product."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % length))
    runs = padded.reshape(len(x), padded.shape[1] // length, length)
    return (runs @ x.new_tensor(signed_hadamard(length, seed))).flatten(1)


def encoded(x: Tensor, side: Side, mode: int) -> Any:
    if side.spec is None:
        return x
    if side.handle is None:
        return quantize(hosted(x), side.spec, seed=seed_value(side.seed))
    return find_history(side.handle).quantize(x, seed_value(side.seed) or 0, mode)


def rounded(x: Tensor, side: Side, mode: int) -> Any:
    if side.spec is None:
        return x
    if side.handle is None:
        return simulate(hosted(x), side.spec, seed=seed_value(side.seed))
    return dequantize(encoded(x, side, mode), dtype=x.dtype)


def product_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """In bf16, a code times its scale would be rounded a second time."""
    return torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)


@torch.library.custom_op("fpjit::rounded_product", mutates_args=())
def rounded_product(
    a: Tensor,
    b: Tensor,
    a_spec: str | None,
    a_seed: Tensor | None,
    a_handle: Tensor | None,
    b_spec: str | None,
    b_seed: Tensor | None,
    b_handle: Tensor | None,
    mode: int,
    hadamard: int,
    sign_seed: str,
    acc: str | None,
    promote: int | None,
) -> Tensor:
    left, right = Side(a_spec, a_seed, a_handle), Side(b_spec, b_seed, b_handle)
    dtype = product_dtype(a, b)
    a, b = a.detach().to(dtype), b.detach().to(dtype)
    with torch.autocast(a.device.type, enabled=False):
        if hadamard > 1:
            a, b = (transformed(x, hadamard, int(sign_seed)) for x in (a, b))
        if acc is None:
            y: Tensor = rounded(a, left, mode) @ rounded(b, right, mode).T
            return y
    factors = encoded(a, left, mode), encoded(b, right, mode).T
    modelled: Tensor = matmul(*factors, acc=acc, promote=promote, to=dtype)
    return modelled


@rounded_product.register_fake
def _(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((len(a), len(b)), dtype=product_dtype(a, b))
