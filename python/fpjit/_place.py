"""A place is one array library on one device. It knows that library's arrays, and makes more."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _c
from ._spec import Spec, as_spec

Shape: TypeAlias = tuple[int, ...]
# The dtype, the shape, the strides in bytes, and how far the data is from a multiple of ALIGNMENT.
Geometry: TypeAlias = tuple[Any, Shape, Shape, int]

# A GPU's kernel is prepared for its tensors' alignment, up to this many bytes.
ALIGNMENT = 16

# The one dtype that holds two codes in an item.
PAIRED = "float4_e2m1fn_x2"
DTYPE_NAMES = (
    *("float32", "float64", "float16", "bfloat16", "int32", "int16", "uint16", "int8", "uint8"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float8_e4m3", "float8_e3m4", "float8_e4m3b11fnuz", "float8_e5m3fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", PAIRED),
    *("int4", "uint4", "int2", "uint2"),
)


class Place(ABC):
    """There is one object for each, so places compare by identity."""

    library: str
    # Kernels run in this, if the place has threads of its own, and else in the process's context.
    context: _c.Owned | None = None

    def __init__(self, kind: int, index: int) -> None:
        self.device = _c.Device(kind, index)
        self.is_gpu = kind == _c.CUDA
        self.device_name = f"cuda:{index}" if self.is_gpu else "cpu"

    @abstractmethod
    def find_dtype(self, name: str) -> Any:
        """None if the library lacks it."""

    @abstractmethod
    def describe_dtype(self, dtype: Any) -> tuple[str, int]:
        """Its name and its size in bytes."""

    @abstractmethod
    def geometry(self, array: Any) -> Geometry: ...

    @abstractmethod
    def address(self, array: Any) -> int:
        """Of the first item."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: Any) -> Any: ...

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None:
        """Copies between arrays of one format, whatever their strides. The source broadcasts."""

    @abstractmethod
    def view(self, array: Any, dtype: Any, shape: Shape) -> Any:
        """The same memory in another dtype of the same size. The shapes fold alike."""

    @abstractmethod
    def transpose(self, matrix: Any) -> Any: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any:
        """Takes a dense array of one of NumPy's own dtypes."""

    @abstractmethod
    def download(self, array: Any) -> NDArray[Any]:
        """Takes an array of one of NumPy's own dtypes."""

    @abstractmethod
    def claim(self, array: Any) -> None:
        """Announces a write, or says why the array may not be written."""

    @abstractmethod
    def read_only(self, copy: Any) -> Any:
        """For a copy that the caller might take for the original, so that a lost write raises."""

    def is_readable(self, dtype: Any) -> bool:
        """Whether C can read such items as they lie."""
        return True

    def compact(self, array: Any) -> Any:
        """A dense copy that C can read."""
        dtype, shape, _, _ = self.geometry(array)
        copy = self.empty(shape, self.find_dtype(self.describe_dtype(dtype)[0]))
        self.assign(copy, array)
        return copy

    def literal(self, numbers: NDArray[Any]) -> Any:
        """An array of the caller's own numbers. A GPU gets them by value, so nothing waits."""
        if not self.is_gpu:
            return self.upload(numbers)
        array = self.empty(numbers.shape, self.find_dtype(numbers.dtype.name))
        data = np.ascontiguousarray(numbers).tobytes()
        _c.memory_write(self.device, self.address(array), data, len(data), self.stream())
        self.finish()
        return array

    def is_capturing(self) -> bool:
        """Whether its stream is being captured into a CUDA graph, and so cannot be awaited."""
        return False

    def export(self, array: Any) -> Any:
        """The array as the caller gets it."""
        return array

    def stream(self) -> int | None:
        return None

    def finish(self) -> None:
        """Follows each launch on a GPU."""
        return

    def dtype_for(self, spec: Spec) -> Any:
        """The dtype with the spec's codes and values."""
        for name in DTYPE_NAMES:
            if as_spec(name)._format == spec._format and self.find_dtype(name) is not None:
                return self.find_dtype(name)
        raise TypeError(self.explain_missing_dtype(spec))

    def explain_missing_dtype(self, spec: Spec) -> str:
        return f"{self.library} has no dtype for {spec}"


def check_together(places: Sequence[Place]) -> None:
    """On a GPU, each library has a stream of its own, and nothing would order them."""
    first = places[0]
    for other in places:
        if other.device_name != first.device_name:
            raise ValueError(
                f"the arrays must be on one device, but are on {first.device_name} and "
                f"{other.device_name}"
            )
        if other.is_gpu and other is not first:
            raise ValueError(
                f"arrays on a GPU must come from one library, but come from {first.library} and "
                f"{other.library}"
            )
