"""DLPack's structs, and an array that is made from a capsule or makes one."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _c
from ._place import PAIRED, Shape

DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED = 1, 2, 3, 13
DEVICE_KINDS = {DL_CPU: _c.CPU, DL_CUDA_HOST: _c.CPU, DL_CUDA: _c.CUDA, DL_CUDA_MANAGED: _c.CUDA}
LEGACY_STREAM = 1
READ_ONLY, COPIED, PADDED = 1, 2, 4

FLOAT8_NAMES = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# The type code, bits and lanes of each dtype.
DTYPES = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"float8_{name}": (code, 8, 1) for code, name in enumerate(FLOAT8_NAMES, 7)},
    "float6_e2m3fn": (15, 6, 1),
    "float6_e3m2fn": (16, 6, 1),
    "float4_e2m1fn": (17, 4, 1),
    PAIRED: (17, 4, 2),
}
DTYPE_NAMES = {triple: name for name, triple in DTYPES.items()}


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class DLTensor(Structure):
    _fields_ = (
        fields(ctypes.c_void_p, "data")
        + fields(c_int32, "device_type device_id ndim")
        + fields(c_uint8, "code bits")
        + fields(c_uint16, "lanes")
        + fields(POINTER(c_int64), "shape strides")
        + fields(c_uint64, "byte_offset")
    )


class DLManagedTensorVersioned(Structure):
    _fields_ = (
        fields(c_uint32, "major minor")
        + fields(ctypes.c_void_p, "manager deleter")
        + fields(c_uint64, "flags")
        + fields(DLTensor, "tensor")
    )


capsule_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: Any) -> tuple[DLTensor, DLManagedTensorVersioned | None]:
    """Its tensor, and what holds that if it is of version 1."""
    if capsule_is_valid(capsule, b"dltensor"):
        return DLTensor.from_address(capsule_pointer(capsule, b"dltensor")), None
    if not capsule_is_valid(capsule, b"dltensor_versioned"):
        raise TypeError("__dlpack__ returned no DLPack capsule, or one that is already used")
    managed = DLManagedTensorVersioned.from_address(capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise TypeError(f"fpjit reads version 1 of DLPack, not version {managed.major}")
    return managed.tensor, managed


def item_bytes(dtype: str) -> int:
    _, bits, lanes = DTYPES[dtype]
    return -(-bits * lanes // 8)


def is_narrow(dtype: str) -> bool:
    """An Array has a byte for each such item. DLPack packs them, unless a flag says otherwise."""
    _, bits, lanes = DTYPES[dtype]
    return bits * lanes < 8


def dense_strides(shape: Shape, size: int) -> Shape:
    return tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Interface:
    """Lets NumPy wrap an array's address. On a GPU, nothing may read through the result."""

    def __init__(self, array: Array, is_writable: bool = True) -> None:
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "data": (array._address or 1, not is_writable),
            "typestr": f"=u{item_bytes(array.dtype)}",
            "shape": array.shape,
            "strides": array._strides,
        }


@dataclass(frozen=True, eq=False, repr=False)
class Array:
    """A result for a DLPack producer whose library has no from_dlpack. It is a producer too."""

    shape: Shape
    dtype: str
    _strides: Shape
    _address: int
    _device: tuple[int, int]
    _owner: Any
    _is_writable: bool = True
    # One from before version 1, whose capsule cannot say whether it may be written.
    _old_producer: Any = None
    _is_packed: bool = False  # Only until it is located.

    def __repr__(self) -> str:
        return f"fpjit.Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an fpjit.Array does not pickle: pass it to a library's from_dlpack first")

    @property
    def device(self) -> str:
        return f"cuda:{self._device[1]}" if self._device[0] == _c.CUDA else "cpu"

    def __dlpack_device__(self) -> tuple[int, int]:
        return DL_CUDA if self._device[0] == _c.CUDA else DL_CPU, self._device[1]

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Any stream may use it at once, since the call that made it has waited."""
        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"an fpjit.Array can only be shared, on {self.device}")
        # NumPy's capsule has a deleter in C, which is safe on any thread and at exit.
        is_versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
        wrapper: Any = np.asarray(Interface(self, self._is_writable or not is_versioned))
        capsule = wrapper.__dlpack__(**({"max_version": max_version} if is_versioned else {}))
        tensor, managed = open_capsule(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code, tensor.bits, tensor.lanes = DTYPES[self.dtype]
        if is_narrow(self.dtype):
            if not managed:
                raise BufferError(f"{self.dtype} can only be shared through version 1 of DLPack")
            managed.flags |= PADDED
        return capsule


def request_capsule(producer: Any, stream: int | None) -> Any:
    try:
        return producer.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # The standard's way to find a producer from before version 1.
        return producer.__dlpack__(stream=stream)


def borrow(producer: Any) -> Array:
    device_type, index = producer.__dlpack_device__()
    if device_type not in DEVICE_KINDS:
        raise ValueError(f"fpjit runs on cpu and cuda, not on DLPack's device type {device_type}")
    is_gpu = DEVICE_KINDS[device_type] == _c.CUDA
    try:
        capsule = request_capsule(producer, LEGACY_STREAM if is_gpu else None)
    except BufferError as error:
        raise ValueError(f"the array cannot be shared through DLPack: {error}") from error
    tensor, managed = open_capsule(capsule)
    flags = managed.flags if managed else 0
    dtype = DTYPE_NAMES.get((tensor.code, tensor.bits, tensor.lanes))
    if not dtype:
        raise TypeError(
            f"DLPack's type code {tensor.code} with {tensor.lanes} x {tensor.bits} bits is no "
            "format that fpjit knows"
        )
    shape, size = tuple(tensor.shape[: tensor.ndim]), item_bytes(dtype)
    strides = dense_strides(shape, size)
    if tensor.strides:
        strides = tuple(size * stride for stride in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    device = (DEVICE_KINDS[device_type], index if is_gpu else 0)
    # The capsule is kept and never renamed, so its own destructor releases the memory.
    return Array(
        *(shape, dtype, strides, address, device, capsule),
        _is_writable=not flags & (READ_ONLY | COPIED),
        _old_producer=None if managed else producer,
        _is_packed=is_narrow(dtype) and not flags & PADDED,
    )
