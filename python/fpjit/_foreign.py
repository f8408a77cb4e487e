"""The arrays of any other library, through DLPack. Results lie in memory that C allocates."""

import importlib
import itertools
import math
import sys
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _c
from ._dlpack import DTYPES, Array, Interface, borrow, dense_strides, is_narrow, item_bytes
from ._launch import cast, conversion_to_array
from ._layout import Operand, array_blueprint, fold_strides, packed_blueprint, raw_layout
from ._numpy import NUMPY
from ._place import ALIGNMENT, Geometry, Place, Shape
from ._spec import F32, as_spec, carrier


class Foreign(Place):
    def __init__(self, module: str | None, kind: int, index: int) -> None:
        super().__init__(kind, index)
        self.module = module
        self.library = module or "DLPack"

    def find_dtype(self, name: str) -> Any:
        return name if name in DTYPES else None

    def describe_dtype(self, dtype: Any) -> tuple[str, int]:
        return dtype, item_bytes(dtype)

    def geometry(self, array: Array) -> Geometry:
        return array.dtype, array.shape, array._strides, self.is_gpu * array._address % ALIGNMENT

    def address(self, array: Array) -> int:
        return array._address

    def empty(self, shape: Shape, dtype: Any) -> Array:
        size, device = item_bytes(dtype), self.device
        length = size * math.prod(shape)
        if length > sys.maxsize:
            raise ValueError(f"the shape {shape} is too large")
        memory = _c.Owned(partial(_c.memory_free, device), _c.memory_allocate, device, length)
        strides = dense_strides(shape, size)
        return Array(shape, dtype, strides, memory.address, (device.kind, device.index), memory)

    def assign(self, target: Array, source: Array) -> None:
        if not self.is_gpu:
            np.asarray(Interface(target))[...] = np.asarray(Interface(source))
            return
        missing = len(target.shape) - len(source.shape)
        steps = [step * (n > 1) for n, step in zip(source.shape, source._strides, strict=True)]
        source = replace(source, shape=target.shape, _strides=(0,) * missing + tuple(steps))
        for to, origin in zip(self.split(target), self.split(source), strict=True):
            cast(origin, to)

    def split(self, array: Array) -> list[Operand]:
        """Its bits as matrices over the two longest axes, which makes them few."""
        shape, strides = (1, 1, *array.shape), (0, 0, *array._strides)
        *outer, down, along = sorted(range(len(shape)), key=lambda axis: shape[axis])
        matrix = replace(
            array, shape=(shape[down], shape[along]), _strides=(strides[down], strides[along])
        )
        bits = carrier(8 * item_bytes(array.dtype))
        steps = [[index * strides[axis] for index in range(shape[axis])] for axis in outer]
        starts = (array._address + sum(offsets) for offsets in itertools.product(*steps))
        matrices = [replace(matrix, _address=start) for start in starts]
        return [Operand(raw_layout(self, self.geometry(m), bits), (m,)) for m in matrices]

    def view(self, array: Array, dtype: Any, shape: Shape) -> Array:
        row_stride, column_stride = fold_strides(array.shape, array._strides, item_bytes(dtype))
        strides = (*dense_strides(shape[:-1], row_stride), column_stride) if shape else ()
        return replace(array, dtype=dtype, shape=shape, _strides=strides)

    def transpose(self, matrix: Array) -> Array:
        return replace(matrix, shape=matrix.shape[::-1], _strides=matrix._strides[::-1])

    def upload(self, array: NDArray[Any]) -> Array:
        copy, dense = self.empty(array.shape, array.dtype.name), NUMPY.compact(array)
        start = NUMPY.address(dense)
        _c.memory_copy(self.device, copy._address, NUMPY.device, start, dense.nbytes, None)
        return copy

    def download(self, array: Array) -> NDArray[Any]:
        copy, dense = np.empty(array.shape, array.dtype), self.compact(array)
        start = NUMPY.address(copy)
        _c.memory_copy(NUMPY.device, start, self.device, dense._address, copy.nbytes, None)
        return copy

    def claim(self, array: Array) -> None:
        if not array._is_writable or not allows_assignment(array._old_producer, len(array.shape)):
            raise ValueError("out is read-only")

    def read_only(self, copy: Array) -> Array:
        return replace(copy, _is_writable=False)

    def unpack(self, packed: Array) -> Array:
        """A copy with a byte for each item. All rows of the original are one stream of bits."""
        shape, count, spec = packed.shape, math.prod(packed.shape), as_spec(packed.dtype)
        steps = zip(shape, packed._strides, dense_strides(shape, 1), strict=True)
        if count and any(n > 1 and stride != dense for n, stride, dense in steps):
            raise ValueError(
                f"a packed array of {packed.dtype} must be dense and in row-major order"
            )
        stream = packed_blueprint(self, spec, (count,), ()).layout
        copy = array_blueprint(self, spec, (count,), packed.dtype).allocate()
        cast(Operand(stream, (packed,)), copy)
        return self.read_only(replace(copy.arrays[0], shape=shape, _strides=packed._strides))

    def export(self, array: Array) -> Any:
        if not self.module:
            return array
        module = importlib.import_module(self.module)
        if is_narrow(array.dtype):  # JAX has such types, but cannot take them from a capsule.
            codes = Operand(raw_layout(self, self.geometry(array), None), (array,))
            [values] = conversion_to_array(codes.layout, None, F32).run(codes, None)
            return module.from_dlpack(values).astype(getattr(module, array.dtype))
        result = module.from_dlpack(array)
        if array.dtype == "float64" and (found := borrow(result).dtype) != "float64":
            raise TypeError(
                f"{self.module} turns float64 into {found}: allow it 64 bits, or ask for {found}"
            )
        return result

    def finish(self) -> None:
        # The producer cannot know when our stream is done with its memory.
        _c.synchronize(self.device, None)


def allows_assignment(producer: Any, rank: int) -> bool:
    """Assigning nothing to itself shows whether an array is immutable, as JAX's are."""
    nothing = (slice(0),) if rank else ()
    try:
        if producer is not None:
            producer[nothing] = producer[nothing]
    except (TypeError, ValueError):
        return False
    return True


@cache
def foreign_place(module: str | None, kind: int, index: int) -> Foreign:
    return Foreign(module, kind, index)


def find_module(producer: Any) -> str | None:
    """That of the producer's from_dlpack."""
    if hasattr(producer, "__array_namespace__"):
        module = producer.__array_namespace__()
    else:
        module = sys.modules.get(type(producer).__module__.partition(".")[0])
    return str(module.__name__) if hasattr(module, "from_dlpack") else None


def locate_producer(producer: Any) -> tuple[Place, Array]:
    array = producer if isinstance(producer, Array) else borrow(producer)
    place = foreign_place(find_module(producer), *array._device)
    return place, place.unpack(array) if array._is_packed else array
