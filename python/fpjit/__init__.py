"""Cast, scale and GEMM kernels for any float format, compiled at run time."""

from importlib import import_module
from typing import Any

from . import _c, _pickles
from ._casts import dequantize, quantize, simulate
from ._context import get_num_threads, set_num_threads
from ._dlpack import Array
from ._feedback import Feedback
from ._files import convert_checkpoint, load, load_metadata, save
from ._fitting import fit_table
from ._folded import FoldedQTensor
from ._kernel import Kernel, compile
from ._matmul import matmul
from ._pictures import Picture, plot
from ._pieces import concatenate
from ._prepack import Prepacked, prepack
from ._qtensor import QTensor
from ._spec import Spec, define
from ._sweep import sweep
from ._sweep_results import Figures, Sweep
from ._training import ScalingState, best_log2_scale, dge
from ._tuning import Candidate, clear_tuning, export_tuning, import_tuning, schedules, tune

__version__: str = _c.version().decode()

__all__ = [
    "Array",
    "Candidate",
    "Feedback",
    "Figures",
    "FoldedQTensor",
    "Kernel",
    "Picture",
    "Prepacked",
    "QTensor",
    "ScalingState",
    "Spec",
    "Sweep",
    "best_log2_scale",
    "clear_tuning",
    "compile",
    "concatenate",
    "convert_checkpoint",
    "define",
    "dequantize",
    "dge",
    "export_tuning",
    "fit_table",
    "get_num_threads",
    "import_tuning",
    "load",
    "load_metadata",
    "matmul",
    "plot",
    "prepack",
    "quantize",
    "save",
    "schedules",
    "set_num_threads",
    "simulate",
    "sweep",
    "tune",
]
_pickles.publish(__name__, __all__)


def __getattr__(name: str) -> Any:
    """What runs a model needs PyTorch, which takes seconds to import."""
    if name != "rank":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("fpjit.models").rank
