"""Runs our kernels on PyTorch's threads.

Those spin for a while after each of PyTorch's operations, on the cores that our pool would need.
"""

from ctypes import CDLL, addressof, c_void_p, cast

import torch
from torch import Tensor

from .. import _c, _context
from .._arrays import as_operand
from .._operands import Opaque
from .._place import Place
from .._torch import Torch, locate_tensor

try:
    torch_loop = cast(CDLL(torch._C.__file__).torch_parallel_for, c_void_p)
except AttributeError:
    raise ImportError(
        f"fpjit.torch needs a newer PyTorch: {torch.__version__} has no torch_parallel_for"
    ) from None


@_context.holds_kernels
def cpu_place(threads: int) -> Place:
    options = _c.ContextOptions(
        threads=threads,
        parallel_for=cast(_c.library.fpjit_parallel_for_ranges, _c.ParallelFor),
        user=addressof(torch_loop),
    )
    place = Torch("cpu", 0)
    place.context = _c.Owned(_c.context_free, _c.context_create, options)
    return place


def place_of(tensor: Tensor) -> Place:
    place, _ = locate_tensor(tensor)
    return place if place.is_gpu else cpu_place(torch.get_num_threads())


def hosted(tensor: Tensor) -> Opaque:
    """Stands for the tensor in any call, which then runs on PyTorch's threads."""
    return Opaque(as_operand(place_of(tensor), tensor))
