"""The C library through ctypes. The structs and calls here mirror include/fpjit.h."""

import os
import sys
from collections.abc import Callable
from ctypes import (
    CDLL,
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    sizeof,
    string_at,
)
from pathlib import Path
from typing import Any

CPU, CUDA = 0, 1
DENSE, ROWS, STRIDED = 0, 1, 2
INPUT, OUTPUT, PARAMETER = 0, 1, 2
WHOLE = 2**63 - 1

# Every other status is the caller's mistake, and so a ValueError.
EXCEPTIONS = {6: MemoryError, 7: RuntimeError, 9: OSError, 10: RuntimeError}


def find_directory() -> Path:
    """Where the libraries and the command are: in the package, or else in a checkout's build."""
    checkout = Path(__file__).resolve().parents[2]
    directories = [*sys.modules["fpjit"].__path__, os.getenv("FPJIT_BUILD", checkout / "build")]
    for directory in map(Path, directories):
        if (directory / "libfpjit.so").exists():
            return directory
    raise ImportError(
        f"libfpjit.so is in none of {', '.join(map(str, directories))}: "
        "run `pip install .` or `./dev build` in the checkout"
    )


DIRECTORY = find_directory()
# A CDLL releases the GIL for each call.
library = CDLL(str(DIRECTORY / "libfpjit.so"))


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Sized(Structure):
    """A struct that starts with its own size."""

    _fields_ = fields(c_size_t, "size")

    def __init__(self, **values: Any) -> None:
        super().__init__(size=sizeof(self), **values)


class Error(Structure):
    _fields_ = fields(c_int, "status line column") + fields(c_char * 500, "message")

    def exception(self) -> Exception:
        return EXCEPTIONS.get(self.status, ValueError)(self.message.decode(errors="replace"))


class SpecInfo(Sized):
    _fields_ = (
        fields(c_int, "bits exponent_bits mantissa_bits bias nan")
        + fields(c_bool, "is_integer is_signed is_stochastic")
        + fields(c_bool, "has_nan has_infinity has_zero has_negative_zero")
        + fields(c_uint64, "nan_code infinity_code largest_code")
        + fields(c_double, "largest lowest least_positive least_normal")
        + fields(c_int64, "block_rows block_columns")
        + fields(c_int, "scale_bytes")
        + fields(c_char_p, "element scale")
        + fields(c_int, "table_size")
        + fields(POINTER(c_float), "table")
        + fields(c_bool, "has_zeros has_tensor_scale")
        + fields(c_char_p, "zero")
        + fields(c_int, "zero_bytes rotate_rows rotate_columns")
    )


class Device(Structure):
    _fields_ = fields(c_int, "kind index")


class Plane(Structure):
    _fields_ = (
        fields(c_void_p, "data")
        + fields(c_size_t, "bytes offset")
        + fields(c_int, "layout")
        + fields(c_int64, "row_stride column_stride")
    )


class Tensor(Sized):
    _fields_ = (
        fields(c_void_p, "spec")
        + fields(c_int64, "rows columns")
        + fields(Plane, "codes scales zeros tensor_scale")
        + fields(c_bool, "transposed")
        + fields(Device, "device")
        + fields(c_void_p, "allocation")
    )


class ContextOptions(Sized):
    _fields_ = (
        fields(c_int, "threads")
        + fields(c_char_p, "cpu cache_directory")
        + fields(c_uint64, "cache_bytes")
        + fields(c_bool, "no_disk_cache")
        + fields(c_void_p, "parallel_for log user")
        + fields(Device, "device")
    )


class ContextInfo(Sized):
    _fields_ = (
        fields(c_int, "threads")
        + fields(c_char_p, "cpu cache_directory")
        + fields(c_uint64, "compiles disk_hits memory_hits")
        + fields(c_double, "compile_seconds")
        + fields(Device, "device")
    )


class PrepareOptions(Sized):
    _fields_ = (
        fields(Device, "device")
        + fields(POINTER(Tensor), "inputs outputs")
        + fields(c_size_t, "input_count output_count")
        + fields(c_char_p, "schedule")
    )


class Arguments(Sized):
    _fields_ = (
        fields(POINTER(Tensor), "inputs outputs")
        + fields(c_size_t, "input_count output_count")
        + fields(POINTER(c_float), "parameters")
        + fields(c_size_t, "parameter_count")
        + fields(POINTER(c_uint64), "seed")
        + fields(c_void_p, "workspace")
        + fields(c_size_t, "workspace_bytes")
        + fields(c_void_p, "stream")
        + fields(POINTER(c_double), "parameters_f64")
    )


class CastOptions(Sized):
    _fields_ = (
        fields(POINTER(c_uint64), "seed")
        + fields(POINTER(Tensor), "scales")
        + fields(c_void_p, "stream")
        + fields(POINTER(Tensor), "zeros tensor_scale amax transpose")
    )


class MatmulOptions(Sized):
    _fields_ = (
        fields(POINTER(c_float), "alpha")
        + fields(c_float, "beta")
        + fields(POINTER(Tensor), "bias")
        + fields(POINTER(c_uint64), "seed")
        + fields(c_void_p, "stream")
        + fields(c_char_p, "accumulator")
        + fields(c_int, "promote")
        + fields(c_char_p, "schedule")
        + fields(c_void_p, "quantize_a")
        + fields(c_int64, "batch")
        + fields(c_bool, "shares_a shares_b")
        + fields(POINTER(c_double), "alpha_f64 beta_f64")
    )


class GemmOptions(Sized):
    _fields_ = (
        fields(c_void_p, "to")
        + fields(c_uint32, "alpha_value beta_value c bias")
        + fields(c_char_p, "accumulator")
        + fields(c_int, "promote")
    )


class Candidate(Sized):
    _fields_ = (
        fields(c_size_t, "product")
        + fields(c_char_p, "schedule failure")
        + fields(c_double, "seconds operations spent_seconds")
        + fields(c_bool, "is_heuristic is_winner is_recorded")
    )


CandidateCallback = CFUNCTYPE(c_bool, c_void_p, POINTER(Candidate))


class TuneOptions(Sized):
    _fields_ = (
        fields(POINTER(PrepareOptions), "prepare")
        + fields(c_double, "budget_seconds")
        + fields(CandidateCallback, "report")
        + fields(c_void_p, "user")
    )


class ScalingOptions(Sized):
    _fields_ = fields(c_int, "window margin") + fields(c_bool, "never_in_time")


class ScalingInfo(Sized):
    _fields_ = (
        fields(c_void_p, "spec")
        + fields(c_int, "window margin")
        + fields(c_uint64, "count")
        + fields(c_bool, "never_in_time is_warming_up is_in_time")
    )


class DgeOptions(Sized):
    _fields_ = fields(c_float, "k limit") + fields(c_void_p, "stream")


class EmitOptions(Sized):
    _fields_ = (
        fields(c_char_p, "target")
        + fields(c_int, "stage")
        + fields(POINTER(PrepareOptions), "prepare")
    )


def declare(name: str, result: Any, *parameters: Any, within: CDLL = library) -> Callable[..., Any]:
    function = within[f"fpjit_{name}"]
    function.restype, function.argtypes = result, parameters
    return function


def checked(name: str, *parameters: Any, within: CDLL = library) -> Callable[..., None]:
    """A call that ends in an fpjit_error, as a function that raises instead."""
    function = declare(name, c_int, *parameters, POINTER(Error), within=within)

    def call(*arguments: Any) -> None:
        error = Error()
        if function(*arguments, error):
            raise error.exception()

    return call


Handle, NewHandle, TensorPointer = c_void_p, POINTER(c_void_p), POINTER(Tensor)

version = declare("version", c_char_p)
free = declare("free", None, c_void_p)

spec_parse = checked("spec_parse", c_char_p, NewHandle)
spec_free = declare("spec_free", None, Handle)
spec_text = declare("spec_text", c_char_p, Handle)
spec_describe = checked("spec_describe", Handle, POINTER(SpecInfo))

device_parse = checked("device_parse", c_char_p, POINTER(Device))
memory_allocate = checked("memory_allocate", Device, c_size_t, NewHandle)
memory_free = declare("memory_free", None, Device, c_void_p)
memory_copy = checked("memory_copy", Device, c_void_p, Device, c_void_p, c_size_t, c_void_p)
memory_write = checked("memory_write", Device, c_void_p, c_void_p, c_size_t, c_void_p)
synchronize = checked("synchronize", Device, c_void_p)

context_create = checked("context_create", POINTER(ContextOptions), NewHandle)
context_free = declare("context_free", None, Handle)
context_describe = checked("context_describe", Handle, POINTER(ContextInfo))

graph_create = declare("graph_create", Handle)
graph_input = declare("graph_input", c_uint32, Handle, c_char_p, Handle)
graph_cast = declare("graph_cast", c_uint32, Handle, c_uint32, Handle, c_uint32)
graph_gemm = declare("graph_gemm", c_uint32, Handle, c_uint32, c_uint32, POINTER(GemmOptions))
graph_output = declare("graph_output", None, Handle, c_char_p, c_uint32)
graph_check = checked("graph_check", Handle)
graph_parse = checked("graph_parse", c_char_p, c_size_t, NewHandle)
graph_free = declare("graph_free", None, Handle)
graph_port_count = declare("graph_port_count", c_size_t, Handle, c_int)
graph_port_name = declare("graph_port_name", c_char_p, Handle, c_int, c_size_t)
graph_port_spec = checked("graph_port_spec", Handle, c_int, c_size_t, NewHandle)

prepare = checked("prepare", Handle, Handle, POINTER(PrepareOptions), NewHandle)
kernel_free = declare("kernel_free", None, Handle)
kernel_schedule = declare("kernel_schedule", c_char_p, Handle, c_size_t)
kernel_output_shape = checked(
    "kernel_output_shape", Handle, POINTER(Arguments), c_size_t, *[POINTER(c_int64)] * 2
)
emit = checked("emit", Handle, Handle, POINTER(EmitOptions), NewHandle, POINTER(c_size_t))
# With no declared parameters, ctypes passes ready-made references on in far less time.
call_unchecked = library["fpjit_call"]

quantize = checked("quantize", Handle, TensorPointer, TensorPointer, POINTER(CastOptions))
simulate = checked("simulate", Handle, TensorPointer, Handle, TensorPointer, POINTER(CastOptions))
matmul = checked("matmul", Handle, *[TensorPointer] * 3, POINTER(MatmulOptions))

schedules = checked("schedules", Handle, Handle, POINTER(PrepareOptions), c_size_t, NewHandle)
tune = checked("tune", Handle, Handle, POINTER(TuneOptions))
tuning_export = checked("tuning_export", Handle, NewHandle)
tuning_import = checked("tuning_import", Handle, c_char_p, c_size_t, POINTER(c_size_t))
tuning_clear = checked("tuning_clear", Handle)

scaling_create = checked("scaling_create", Handle, POINTER(ScalingOptions), NewHandle)
scaling_free = declare("scaling_free", None, Handle)
scaling_describe = checked("scaling_describe", Handle, POINTER(ScalingInfo))
scaling_allow_in_time = declare("scaling_allow_in_time", None, Handle, c_bool)
scaling_quantize = checked(
    "scaling_quantize", Handle, Handle, TensorPointer, TensorPointer, POINTER(CastOptions)
)
scaling_read = checked("scaling_read", Handle, POINTER(c_float), POINTER(c_float), c_void_p)
scaling_save = checked("scaling_save", Handle, NewHandle)
scaling_restore = checked("scaling_restore", c_char_p, c_size_t, NewHandle)
best_log2_scale = checked(
    "best_log2_scale", Handle, TensorPointer, Handle, POINTER(CastOptions), POINTER(c_int)
)
dge = checked("dge", Handle, TensorPointer, Handle, TensorPointer, POINTER(DgeOptions))


class Owned:
    """What a C call made, until the last user lets go. It passes to C as its pointer."""

    def __init__(self, release: Callable[[c_void_p], None], make: Callable[..., None], *given: Any):
        self._as_parameter_ = c_void_p()
        self.release = release
        make(*given, self._as_parameter_)
        self.reference = c_void_p.from_param(self._as_parameter_.value)

    @property
    def address(self) -> int:
        return self._as_parameter_.value or 0

    def __del__(self) -> None:
        if self._as_parameter_:
            self.release(self._as_parameter_)


def new_text(make: Callable[..., None], *given: Any) -> str:
    text = Owned(free, make, *given)
    return string_at(text._as_parameter_).decode()
