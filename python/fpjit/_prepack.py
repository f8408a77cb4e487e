"""Weights that are laid out once for many products with few rows."""

from ctypes import sizeof
from typing import Any, NoReturn

from . import _c, _context
from ._arrays import ArrayLike
from ._graph import transposed_spec
from ._launch import logical_spec
from ._layout import Operand, Plane, layout_of, plane_in
from ._operands import Opaque, read
from ._operators import Encoded
from ._place import Place, Shape
from ._qtensor import QTensor
from ._spec import Spec

CACHE_LINE = 64


class Prepacked(Opaque, Encoded):
    """What `prepack` returns. It stands for its matrix in `matmul` and in kernels."""

    @property
    def shape(self) -> Shape:
        return self._operand.shape

    @property
    def spec(self) -> Spec:
        return logical_spec(self._operand.layout)

    @property
    def device(self) -> str:
        return self._operand.layout.place.device_name

    def __repr__(self) -> str:
        return f"<fpjit.Prepacked {self.spec.name} {self.shape} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("prepacked weights cannot be saved; save the weights, and prepack again")


def adopt(place: Place, plane: _c.Plane) -> Any:
    """A copy in the library's own memory, which it frees in step with its streams."""
    array = place.empty((plane.bytes + CACHE_LINE,), place.find_dtype("uint8"))
    # Only NumPy's arrays can start inside a line, which would split every other load.
    if skipped := -place.address(array) % CACHE_LINE:
        array = array[skipped:]
    if plane.bytes:
        device, address = place.device, place.address(array)
        _c.memory_copy(device, address, device, plane.data, plane.bytes, place.stream())
    return array


def prepack(b: ArrayLike | QTensor) -> Prepacked:
    """Copies the K x N right operand of `matmul` into the order that its device reads best."""
    source = read(b, "b")
    if len(source.shape) != 2:
        raise ValueError(f"b must be a matrix, but its shape is {source.shape}")
    place, tensor = source.layout.place, _c.Tensor()
    options = _c.PrepackOptions(stream=place.stream())
    made = _c.Owned(_c.prepacked_free, _c.prepack, _context.current, source.tensor(), options)
    _c.prepacked_tensor(made, tensor, sizeof(tensor))
    found = {role: plane_in(tensor, source.layout.spec, role) for role in source.layout.roles}
    planes = tuple(Plane(role, p.layout, 0, 0, 0, p.bytes, 0) for role, p in found.items())
    spec = transposed_spec(logical_spec(source.layout))
    layout = layout_of(place, spec, (tensor.rows, tensor.columns), planes, True)
    return Prepacked(Operand(layout, tuple(adopt(place, plane) for plane in found.values())))
