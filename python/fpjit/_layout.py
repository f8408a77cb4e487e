"""How a tensor lies in memory, apart from where. A layout is worked out once and then cached."""

from __future__ import annotations

import math
from ctypes import sizeof
from functools import lru_cache
from typing import Any, NamedTuple

from . import _c
from ._context import CACHED
from ._place import ALIGNMENT, PAIRED, Geometry, Place, Shape
from ._spec import ROLES, WRITTEN, Spec, container_bytes, roles_of, spec_of_dtype


class NeedsCopyError(Exception):
    """C cannot read the array as it lies."""


class Plane(NamedTuple):
    """An fpjit_plane with no address. Its role says which of its spec's it is."""

    role: str
    kind: int
    row_stride: int
    column_stride: int
    offset: int
    bytes: int
    misalignment: int


class Layout:
    """An fpjit_tensor with no addresses. The shape is that of the stored, untransposed codes."""

    def __init__(
        self, place: Place, spec: Spec, shape: Shape, planes: tuple[Plane, ...], is_transposed: bool
    ) -> None:
        self.place, self.spec, self.shape = place, spec, shape
        self.planes, self.is_transposed = planes, is_transposed
        self.roles = tuple(plane.role for plane in planes)
        rows, columns = fold(shape)
        self.logical_shape = (columns, rows) if is_transposed else shape
        if max(rows, columns) > _c.WHOLE:
            raise ValueError(f"the shape {shape} is too large")
        self.example = _c.Tensor(
            spec=spec._handle.address,
            rows=rows,
            columns=columns,
            transposed=is_transposed,
            device=place.device,
        )
        for role, kind, down, along, offset, size, misalignment in planes:
            # It is never read, but tells fpjit_prepare the alignment, and that the plane is there.
            data = ALIGNMENT + (misalignment - offset) % ALIGNMENT
            plane_in(self.example, spec, role).__init__(data, size, offset, kind, down, along)


@lru_cache(CACHED)
def layout_of(
    place: Place, spec: Spec, shape: Shape, planes: tuple[Plane, ...], is_transposed: bool
) -> Layout:
    return Layout(place, spec, shape, planes, is_transposed)


class Operand:
    """A layout, with the array that holds each of its planes."""

    __slots__ = ("arrays", "layout")

    def __init__(self, layout: Layout, arrays: tuple[Any, ...]) -> None:
        self.layout = layout
        self.arrays = arrays

    @property
    def shape(self) -> Shape:
        return self.layout.logical_shape

    def transposed(self) -> Operand:
        old = self.layout
        new = layout_of(old.place, old.spec, old.shape, old.planes, not old.is_transposed)
        return Operand(new, self.arrays)

    def plane(self, role: str, spec: Spec) -> Operand:
        """One plane as an unscaled tensor of its own."""
        old = self.layout
        index = old.roles.index(role)
        shape = plane_shape(role, old.spec, old.shape)
        plane = old.planes[index]._replace(role="codes")
        if not holds_streams(role) and plane.kind == _c.LAYOUT_DENSE:
            plane = unpacked_plane(spec, shape)
        new = layout_of(old.place, spec, shape, (plane,), old.is_transposed)
        return Operand(new, (self.arrays[index],))

    def tensor(self) -> _c.Tensor:
        """It points into the arrays, and so lives no longer than they do."""
        tensor = _c.Tensor.from_buffer_copy(self.layout.example)
        for plane, array in zip(self.layout.planes, self.arrays, strict=True):
            if plane.bytes:
                address = self.layout.place.address(array) - plane.offset
                plane_in(tensor, self.layout.spec, plane.role).data = address
        return tensor


def holds_streams(role: str) -> bool:
    """Whether the plane's rows are bit streams. Other planes have an item for each entry."""
    return role == "codes" or role.startswith(WRITTEN)


def plane_offset(spec: Spec, role: str) -> int:
    """In an fpjit_tensor."""
    slot = ROLES.index(role) if role in ROLES else spec._parts[role].slot
    if slot < len(ROLES):
        return int(getattr(_c.Tensor, ROLES[slot]).offset)
    return int(_c.Tensor.more_planes.offset) + (slot - len(ROLES)) * sizeof(_c.Plane)


def plane_in(tensor: _c.Tensor, spec: Spec, role: str) -> _c.Plane:
    return _c.Plane.from_buffer(tensor, plane_offset(spec, role))


def data_word(index: int, spec: Spec, role: str) -> int:
    """Where a plane's address is in an array of fpjit_tensor, counted in words."""
    return (index * sizeof(_c.Tensor) + plane_offset(spec, role)) // 8


def fold(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def plane_shape(role: str, spec: Spec, shape: Shape) -> Shape:
    if role in ("codes", "tensor_scale"):
        return shape if role == "codes" else ()
    part = spec._parts[role if role.startswith(WRITTEN) else "scales"]
    if part.block == (_c.WHOLE, _c.WHOLE):  # One block, even if the tensor is empty.
        return part.table
    sides = zip(fold(shape), part.block, part.table, strict=True)
    return tuple(-(-extent // size) * entries for extent, size, entries in sides)


def packed_shape(spec: Spec, shape: Shape, role: str = "codes") -> tuple[int, int]:
    rows, columns = fold(plane_shape(role, spec, shape))
    return rows, -(-columns * spec._parts[role].bits // 8)


def fold_strides(shape: Shape, strides: Shape, size: int) -> tuple[int, int]:
    """The strides of the matrix that the leading axes fold into."""
    rows, columns = fold(shape)
    axes = [axis for axis in zip(shape[:-1], strides[:-1], strict=True) if axis[0] > 1]
    if rows and columns:
        for (_, outer), (extent, inner) in zip(axes, axes[1:], strict=False):
            if outer != extent * inner:
                raise NeedsCopyError
    along = strides[-1] if columns > 1 else size
    return axes[-1][1] if axes else columns * size, along


def describe_plane(place: Place, geometry: Geometry, is_packed: bool) -> Plane:
    """The items of a packed array are the bytes of bit streams, and otherwise one code each."""
    dtype, shape, strides, misalignment = geometry
    _, size = place.describe_dtype(dtype)
    rows, columns = fold(shape)
    down, along = fold_strides(shape, strides, size)
    if not rows * columns:
        return Plane("codes", _c.LAYOUT_DENSE, 0, 0, 0, 0, 0)
    if not place.is_readable(dtype) or (is_packed and along != size):
        raise NeedsCopyError
    reaches = ((rows - 1) * down, (columns - 1) * along)
    before = -sum(reach for reach in reaches if reach < 0)
    length = sum(map(abs, reaches)) + size
    if is_packed:
        return Plane("codes", _c.LAYOUT_ROWS, down, 0, before, length, misalignment)
    return Plane("codes", _c.LAYOUT_STRIDED, down, along, before, length, misalignment)


@lru_cache(CACHED)
def raw_layout(place: Place, geometry: Geometry, spec: Spec | None) -> Layout:
    """Of an array as an unscaled tensor. With a spec, its items are codes of that spec."""
    dtype, shape, _, _ = geometry
    name, _ = place.describe_dtype(dtype)
    spec = spec or spec_of_dtype(name)
    if name == PAIRED:
        shape = (*shape[:-1], 2 * fold(shape)[1])
    return layout_of(place, spec, shape, (describe_plane(place, geometry, name == PAIRED),), False)


class Blueprint:
    """A layout, and the shape and dtype of a new array for each of its planes."""

    def __init__(self, layout: Layout, arrays: list[tuple[Shape, Any]]) -> None:
        self.layout, self.arrays = layout, arrays

    def allocate(self) -> Operand:
        empty = self.layout.place.empty
        return Operand(self.layout, tuple([empty(shape, dtype) for shape, dtype in self.arrays]))


def dense_plane(role: str, shape: Shape, size: int) -> Plane:
    return Plane(role, _c.LAYOUT_DENSE, 0, 0, 0, size * math.prod(shape), 0)


def unpacked_plane(spec: Spec, shape: Shape) -> Plane:
    """A dense array with one code in each item. C's dense layout would pack narrower codes."""
    size = container_bytes(spec.bits)
    plane = dense_plane("codes", shape, size)
    if spec.bits == 8 * size:
        return plane
    return plane._replace(
        kind=_c.LAYOUT_STRIDED, row_stride=size * fold(shape)[1], column_stride=size
    )


def plane_dtype_name(role: str, spec: Spec) -> str:
    info = spec._info
    if holds_streams(role):
        return "uint8"
    if role == "zeros":
        return f"{'int' if info.is_signed else 'uint'}{8 * info.zero_bytes}"
    return f"uint{8 * info.scale_bytes}" if role == "scales" else "float32"


@lru_cache(CACHED)
def packed_blueprint(place: Place, spec: Spec, shape: Shape, roles: tuple[str, ...]) -> Blueprint:
    """For a QTensor, with the planes of its spec and those in `roles`."""
    planes, arrays = [], []
    for role in spec._parts:
        if role in roles or role in roles_of(spec):
            items = (
                packed_shape(spec, shape, role)
                if holds_streams(role)
                else plane_shape(role, spec, shape)
            )
            dtype = place.find_dtype(plane_dtype_name(role, spec))
            planes.append(dense_plane(role, items, place.describe_dtype(dtype)[1]))
            arrays.append((items, dtype))
    return Blueprint(layout_of(place, spec, shape, tuple(planes), False), arrays)


@lru_cache(CACHED)
def array_blueprint(place: Place, spec: Spec, shape: Shape, dtype_name: str | None) -> Blueprint:
    """For an array with a code in each item, in the spec's own dtype unless another is named."""
    if spec._has_blocks:
        raise ValueError(f"an array cannot hold {spec.name}, which is scaled")
    dtype = place.find_dtype(dtype_name) if dtype_name else place.dtype_for(spec)
    items, plane = shape, unpacked_plane(spec, shape)
    if place.describe_dtype(dtype)[0] == PAIRED:
        if fold(shape)[1] % 2:
            raise ValueError(f"{PAIRED} needs rows of even length, but the shape is {shape}")
        items = (*shape[:-1], shape[-1] // 2)
        plane = dense_plane("codes", items, 1)
    return Blueprint(layout_of(place, spec, shape, (plane,), False), [(items, dtype)])
