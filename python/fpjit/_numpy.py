"""NumPy's arrays, with the dtypes of ml_dtypes if the caller has imported it."""

import sys
from ctypes import POINTER, c_uint64, cast
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _c
from ._place import Geometry, Place, Shape
from ._spec import Spec

# NumPy's ABI puts the data pointer straight after the object's header, where PyArray_DATA reads
# it. This finds it by the array's own address in words. Each way to ask NumPy for it from Python
# takes longer than a small kernel does.
DATA_POINTERS = cast(object.__basicsize__, POINTER(c_uint64))


class NumPy(Place):
    library = "NumPy"
    empty: Any = np.empty

    def find_dtype(self, name: str) -> Any:
        scalar = getattr(np, name, None) or getattr(sys.modules.get("ml_dtypes"), name, None)
        return np.dtype(scalar) if scalar else None

    def describe_dtype(self, dtype: Any) -> tuple[str, int]:
        return dtype.name, dtype.itemsize

    def geometry(self, array: Any) -> Geometry:
        return array.dtype, array.shape, array.strides, 0

    def address(self, array: Any) -> int:
        found: int = DATA_POINTERS[id(array) >> 3]
        return found

    def assign(self, target: Any, source: Any) -> None:
        # As integers, so that a change of byte order touches no NaN.
        as_bits(target)[...] = as_bits(source)

    def view(self, array: Any, dtype: Any, shape: Shape) -> Any:
        return array.view(dtype).reshape(shape)

    def transpose(self, matrix: Any) -> Any:
        return matrix.T

    def upload(self, array: NDArray[Any]) -> Any:
        return array

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def claim(self, array: Any) -> None:
        if not array.flags.writeable:
            raise ValueError("out is read-only")

    def read_only(self, copy: Any) -> Any:
        return read_only(copy)

    def is_readable(self, dtype: Any) -> bool:
        return bool(dtype.isnative or dtype.itemsize == 1)

    def explain_missing_dtype(self, spec: Spec) -> str:
        if "ml_dtypes" in sys.modules:
            return f"neither NumPy nor ml_dtypes has a dtype for {spec}"
        return f"NumPy has no dtype for {spec}: if ml_dtypes has one, import that first"


def as_bits(array: NDArray[Any]) -> NDArray[Any]:
    bits = np.dtype(f"u{array.itemsize}")
    return array.view(bits if array.dtype.isnative else bits.newbyteorder())


def read_only(copy: NDArray[Any]) -> NDArray[Any]:
    view = copy.view()
    view.flags.writeable = False
    return view


NUMPY = NumPy(_c.CPU, 0)


def check_abi() -> None:
    probe = np.empty(1)
    if sys.implementation.name != "cpython" or NUMPY.address(probe) != probe.ctypes.data:
        raise ImportError("fpjit needs CPython, and a NumPy with the ABI of version 1 or 2")


check_abi()
