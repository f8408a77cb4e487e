"""Cast, scale and GEMM kernels for any float format, compiled at run time."""

from . import _c
from ._casts import dequantize, quantize, simulate
from ._context import get_num_threads, set_num_threads
from ._dlpack import Array
from ._files import load, load_metadata, save
from ._kernel import Kernel, compile
from ._matmul import matmul
from ._qtensor import QTensor
from ._spec import Spec
from ._training import ScalingState, best_log2_scale, dge

__version__: str = _c.version().decode()

__all__ = [
    "Array",
    "Kernel",
    "QTensor",
    "ScalingState",
    "Spec",
    "best_log2_scale",
    "compile",
    "dequantize",
    "dge",
    "get_num_threads",
    "load",
    "load_metadata",
    "matmul",
    "quantize",
    "save",
    "set_num_threads",
    "simulate",
]
