"""Quantized tensors."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from numpy.typing import NDArray

from . import _c, _checks
from ._arrays import ArrayLike, as_operand, locate
from ._grids import (
    codes_fit,
    locate_codes,
    read_grid,
    read_scale_codes,
    refuse_grids,
    spec_for_grids,
)
from ._launch import cast, conversion_to_array, conversion_to_packed, logical_spec
from ._layout import (
    NeedsCopyError,
    Operand,
    array_blueprint,
    describe_plane,
    fold,
    holds_streams,
    layout_of,
    packed_blueprint,
    packed_shape,
    plane_dtype_name,
    plane_shape,
)
from ._numpy import NUMPY, read_only
from ._operators import Encoded, operations
from ._pickles import library_name, named_place
from ._place import PAIRED, Place, Shape
from ._spec import F32, WRITTEN, Spec, SpecLike, as_spec, carrier, container_bytes, roles_of
from ._torch import torch_place


class QTensor(Encoded):
    """Codes with their scales.

    Its arrays share its memory wherever they are stored that way, and are otherwise copies, as
    `scales` always is. Those are read-only.
    """

    __slots__ = ("_operand",)
    _operand: Operand

    def __init__(
        self,
        spec: SpecLike,
        shape: int | Sequence[int],
        codes: ArrayLike | Mapping[str, ArrayLike],
        *,
        scales: ArrayLike = None,
        scale_codes: ArrayLike = None,
        zeros: ArrayLike = None,
        tensor_scale: ArrayLike = None,
    ) -> None:
        """Wraps packed uint8 rows. A scaled spec needs the values of its scales, or their codes.

        A written format takes a dict instead, with such rows for each plane.
        """
        spec = spec_for_grids(as_spec(spec), scales, scale_codes, zeros)
        if spec.is_written:
            if tensor_scale is not None:
                refuse_grids(spec)
            self._operand = read_written(codes, spec, _checks.shape(shape))
            return
        elements = read_packed(codes, spec, _checks.shape(shape))
        self._operand = assemble(elements, spec, scales, scale_codes, zeros, tensor_scale)

    @staticmethod
    def from_planes(
        spec: SpecLike, shape: int | Sequence[int], planes: Mapping[str, ArrayLike]
    ) -> QTensor:
        """Packs the values of a written format's planes. Each is cast to its plane's spec."""
        spec, shape = as_spec(spec), _checks.shape(shape)
        packed = {}
        for role, values in name_planes(planes, spec).items():
            name, source = role.removeprefix(WRITTEN), as_operand(*locate(values, role))
            if fold(source.shape) != (wanted := plane_shape(role, spec, shape)):
                raise ValueError(f"{name} must have the shape {wanted}, but has {source.shape}")
            conversion = conversion_to_packed(source.layout, as_spec(spec._parts[role].spec))
            packed[name] = source.layout.place.export(conversion.run(source, None)[0])
        return QTensor(spec, shape, packed)

    @staticmethod
    def from_array(
        array: ArrayLike,
        spec: SpecLike = None,
        *,
        scales: ArrayLike = None,
        scale_codes: ArrayLike = None,
        zeros: ArrayLike = None,
        tensor_scale: ArrayLike = None,
    ) -> QTensor:
        """Wraps the bits of an array, such as one of ml_dtypes or PyTorch.

        A spec adds keys to the array's own format, or names the format of what unpack() gave.
        """
        if spec is not None:
            check_one_code(as_spec(spec))
        elements = read_elements(array, None if spec is None else as_spec(spec))
        spec = elements.layout.spec if spec is None else as_spec(spec)
        spec = spec_for_grids(spec, scales, scale_codes, zeros)
        return wrap(assemble(elements, spec, scales, scale_codes, zeros, tensor_scale))

    def __repr__(self) -> str:
        return f"QTensor({self.spec.name!r}, shape={self.shape}, device={self.device!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "spec": str(self.spec),
            "shape": self.shape,
            "library": library_name(self._operand.layout.place),
            "device": self.device,
            "planes": self._host_planes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        place, spec = named_place(state["library"], state["device"]), as_spec(state["spec"])
        self._operand = restore(place, spec, state["shape"], state["planes"])._operand

    def __getitem__(self, key: Any) -> QTensor:
        """Indexes the leading axes as NumPy does, and slices the last. Blocks must stay whole."""
        taken: QTensor = operations["[]"](self, key)
        return taken

    def to(self, device: Any = None, *, library: str | None = None) -> QTensor:
        """The same codes on another device, or in "numpy" or "torch". It is itself if they are."""
        own = self._operand.layout.place
        if library not in (None, "numpy", "torch"):
            raise ValueError(f"library must be 'numpy' or 'torch', not {library!r}")
        place = named_place(library or library_name(own), device_name(device or self.device))
        return self if place is own else restore(place, self.spec, self.shape, self._host_planes())

    @property
    def spec(self) -> Spec:
        return logical_spec(self._operand.layout)

    @property
    def shape(self) -> Shape:
        return self._operand.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> str:
        return self._operand.layout.place.device_name

    @property
    def nbytes(self) -> int:
        """Of its packed codes, scales and zero points."""
        layout = self._operand.layout
        packed = packed_blueprint(NUMPY, layout.spec, layout.shape, layout.roles)
        return sum(plane.bytes for plane in packed.layout.planes)

    @property
    def T(self) -> QTensor:
        """The transpose of a matrix, in the same memory. Its blocks turn with it."""
        if self.ndim != 2:
            raise ValueError(f".T needs a matrix, but the shape is {self.shape}")
        return wrap(self._operand.transposed())

    @property
    def mT(self) -> QTensor | SwappedQTensor:
        """Each matrix transposed, in the same memory. Above rank 2, only matmul takes that."""
        if self.ndim < 2:
            raise ValueError(f".mT needs two axes or more, but the shape is {self.shape}")
        return self.T if self.ndim == 2 else SwappedQTensor(self)

    @property
    def codes(self) -> Any:
        """A uint8 matrix, in which each row is a bit stream with its lowest bit first.

        For a written format it is a dict, with such a matrix for each plane.
        """
        if not self.spec.is_written:
            return self._export("codes")
        return {role.removeprefix(WRITTEN): self._export(role) for role in self.spec._parts}

    @property
    def planes(self) -> dict[str, Any]:
        """A copy of each plane by its name, decoded to f32."""
        return {
            role.removeprefix(WRITTEN): self._decode(role) for role in self._operand.layout.roles
        }

    @property
    def scale_codes(self) -> Any:
        """The grid of scales as unsigned integers, or None."""
        return self._export("scales")

    @property
    def scales(self) -> Any:
        """A copy of the grid of scales, decoded to f32, or None."""
        return self._decode("scales") if self.spec.scale else None

    def _decode(self, role: str) -> Any:
        layout = self._operand.layout
        grid = self._operand.plane(role, as_spec(layout.spec._parts[role].spec))
        [values] = conversion_to_array(grid.layout, None, F32).run(grid, None)
        return layout.place.export(layout.place.read_only(values))

    @property
    def zeros(self) -> Any:
        """The grid of zero points, or None."""
        return self._export("zeros")

    @property
    def tensor_scale(self) -> Any:
        """A 0-d f32 array, or None."""
        return self._export("tensor_scale")

    def unpack(self) -> Any:
        """A new array with each element's code as an unsigned integer."""
        check_one_code(self.spec)
        place, bits = self._operand.layout.place, self.spec.bits
        return place.export(self._copy_elements(place, f"uint{8 * container_bytes(bits)}"))

    def to_numpy(self) -> NDArray[Any]:
        """The codes in the dtype of NumPy or ml_dtypes that has their format. No scale applies."""
        if self._operand.layout.place.is_gpu:
            return read_only(restore(NUMPY, self.spec, self.shape, self._host_planes()).to_numpy())
        return NUMPY.download(self._guard(NUMPY, self._to_array(NUMPY)))

    def to_torch(self) -> Any:
        """The codes in the dtype of PyTorch that has their format. No scale applies."""
        if "torch" not in sys.modules:
            raise TypeError("import torch before asking for its tensors")
        place = self._operand.layout.place
        place = torch_place("cuda" if place.is_gpu else "cpu", place.device.index)
        return self._guard(place, self._to_array(place))

    def _to_array(self, place: Place) -> Any:
        check_one_code(self.spec)
        layout = self._operand.layout
        dtype = place.dtype_for(layout.spec.element)
        name, _ = place.describe_dtype(dtype)
        if layout.is_transposed and name != PAIRED:
            return place.transpose(self.T._to_array(place))
        if place is layout.place and (layout.spec.bits == 8 or name == PAIRED):
            [(items, _)] = array_blueprint(place, layout.spec.element, self.shape, name).arrays
            return place.view(self._stored("codes"), dtype, items)
        return self._copy_elements(place, name)

    def _copy_elements(self, place: Place, dtype_name: str) -> Any:
        bits = carrier(self.spec.bits)
        copy = array_blueprint(place, bits, self.shape, dtype_name).allocate()
        cast(self._operand.plane("codes", bits), copy)
        return copy.arrays[0]

    def _export(self, role: str) -> Any:
        layout = self._operand.layout
        if role not in layout.roles:
            return None
        return layout.place.export(self._guard(layout.place, self._stored(role)))

    def _guard(self, place: Place, array: Any) -> Any:
        """Makes an array read-only unless a write to it would reach this tensor."""
        own = map(self._operand.layout.place.address, self._operand.arrays)
        return array if place.address(array) in own else place.read_only(array)

    def _stored(self, role: str) -> Any:
        """The plane as fpjit.quantize would have made it: its own array if that is so already."""
        layout = self._operand.layout
        place, index = layout.place, layout.roles.index(role)
        array, name = self._operand.arrays[index], plane_dtype_name(role, layout.spec)
        dtype, items, _, _ = place.geometry(array)
        found, size = place.describe_dtype(dtype)
        if holds_streams(role):
            rows, width = (
                packed_shape(layout.spec, layout.shape, role),
                layout.spec._parts[role].bits,
            )
            is_packed = fold(items) == rows and (
                layout.planes[index].kind != _c.LAYOUT_STRIDED or width == 8
            )
            if is_packed and size == 1 and not layout.is_transposed:
                is_ready = (found, items) == (name, rows)
                return array if is_ready else place.view(array, place.find_dtype(name), rows)
            bits, shape = carrier(width), plane_shape(role, self.spec, self.shape)
            copy = packed_blueprint(place, bits, shape, ()).allocate()
        elif found == name and items == plane_shape(role, layout.spec, layout.shape):
            return place.transpose(array) if layout.is_transposed and items else array
        else:
            bits = carrier(8 * size)
            shape = plane_shape(role, self.spec, self.shape)
            copy = array_blueprint(place, bits, shape, name).allocate()
        cast(self._operand.plane(role, bits), copy)
        return copy.arrays[0]

    def _host_planes(self) -> dict[str, NDArray[Any]]:
        layout = self._operand.layout
        return {role: layout.place.download(self._stored(role)) for role in layout.roles}


@dataclass(frozen=True)
class SwappedQTensor(Encoded):
    """A batch of quantized matrices, each transposed: an operand for matmul."""

    mT: QTensor

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.mT, "mT")

    @property
    def shape(self) -> Shape:
        *batch, rows, columns = self.mT.shape
        return (*batch, columns, rows)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            "above rank 2, q.mT is only for products: for its values, swap the last two axes of "
            "fpjit.dequantize(q)"
        )


def device_name(device: Any) -> str:
    name = str(device)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(
            f"a QTensor goes to cpu, cuda or cuda:N, not to {name}: for another format, use "
            "fpjit.quantize or fpjit.dequantize"
        )
    torch = sys.modules.get("torch")
    is_current = name == "cuda" and torch and torch.cuda.is_initialized()
    return f"cuda:{torch.cuda.current_device()}" if torch and is_current else name


def wrap(operand: Operand) -> QTensor:
    tensor = object.__new__(QTensor)
    tensor._operand = operand
    return tensor


def restore(place: Place, spec: Spec, shape: Shape, planes: dict[str, NDArray[Any]]) -> QTensor:
    return of_roles(place, spec, shape, {role: place.upload(x) for role, x in planes.items()})


def of_roles(place: Place, spec: Spec, shape: Shape, arrays: dict[str, Any]) -> QTensor:
    """From each plane as it is stored."""
    if spec.is_written:
        parts = {
            role: packed_operand(place, arrays[role], spec, shape, role) for role in spec._parts
        }
        return wrap(joined(parts, spec, shape))
    grids = {role: arrays.get(role) for role in ("zeros", "tensor_scale")}
    elements = packed_operand(place, arrays["codes"], spec, shape)
    return wrap(assemble(elements, spec, None, arrays.get("scales"), **grids))


def read_packed(codes: ArrayLike, spec: Spec, shape: Shape) -> Operand:
    return packed_operand(*locate_codes(codes, "codes", 1), spec, shape)


def check_one_code(spec: Spec) -> None:
    if spec.is_written:
        raise TypeError(
            f"{spec.name} is a written format, whose elements have no code of their own: use "
            "q.planes and QTensor.from_planes"
        )


def name_planes(given: Any, spec: Spec) -> dict[str, Any]:
    if not spec.is_written:
        raise ValueError(f"{spec} is not a written format: use QTensor.from_array")
    if not isinstance(given, Mapping) or set(given) != set(spec.planes):
        found = ", ".join(map(str, given)) if isinstance(given, Mapping) else type(given).__name__
        raise ValueError(f"{spec.name} needs a dict of {', '.join(spec.planes)}, not {found}")
    return {role: given[role.removeprefix(WRITTEN)] for role in spec._parts}


def read_written(codes: Any, spec: Spec, shape: Shape) -> Operand:
    parts = {
        role: packed_operand(*locate_codes(rows, role, 1), spec, shape, role)
        for role, rows in name_planes(codes, spec).items()
    }
    if len({part.layout.place for part in parts.values()}) > 1:
        raise ValueError("the planes must come from one library, and be on one device")
    return joined(parts, spec, shape)


def packed_operand(
    place: Place, array: Any, spec: Spec, shape: Shape, role: str = "codes"
) -> Operand:
    geometry, entry = place.geometry(array), as_spec(spec._parts[role].spec)
    if fold(geometry[1]) != (wanted := packed_shape(spec, shape, role)):
        raise ValueError(
            f"the packed {role} of a tensor of {spec.name} with the shape {shape} have the shape "
            f"{wanted}, but these have {geometry[1]}"
        )
    try:
        plane = describe_plane(place, geometry, is_packed=entry.bits != 8)
    except NeedsCopyError:
        return packed_operand(place, place.compact(array), spec, shape, role)
    layout = layout_of(place, entry, plane_shape(role, spec, shape), (plane,), False)
    return Operand(layout, (array,))


def read_elements(value: ArrayLike, spec: Spec | None) -> Operand:
    place, array = locate(value, "the array")
    if spec is None:
        return as_operand(place, array)
    name, _ = place.describe_dtype(place.geometry(array)[0])
    unsigned = f"uint{8 * container_bytes(spec.bits)}"
    if name != unsigned and as_operand(place, array).layout.spec._format != spec._format:
        raise TypeError(f"an array of {spec} has that format's dtype or {unsigned}, not {name}")
    if name == unsigned and not codes_fit(place, array, spec):
        raise ValueError(
            f"each item must be one code of {spec.bits} bits, but some are larger: for packed "
            "codes, use QTensor(spec, shape, codes)"
        )
    return as_operand(place, array, spec.element)


def assemble(
    elements: Operand,
    spec: Spec,
    scales: ArrayLike,
    scale_codes: ArrayLike,
    zeros: ArrayLike,
    tensor_scale: ArrayLike,
) -> Operand:
    place, shape = elements.layout.place, elements.shape
    if scales is not None and scale_codes is not None:
        raise ValueError("give scales or scale_codes, but not both")
    parts = {"codes": elements}
    if scale_codes is not None:
        parts["scales"] = read_scale_codes(scale_codes, spec, shape, place)
    for role, values in {"scales": scales, "zeros": zeros, "tensor_scale": tensor_scale}.items():
        if values is not None:
            parts[role] = read_grid(values, role, spec, shape, place)
    for role in roles_of(spec):
        if role not in parts:
            raise ValueError(f"a tensor of {spec} needs its {role}")
    for role, part in parts.items():
        if part.layout.place is not place:
            parts[role] = bring(part, plane_dtype_name(role, spec), place)
    return joined(parts, spec, shape)


def joined(parts: dict[str, Operand], spec: Spec, shape: Shape) -> Operand:
    place = next(iter(parts.values())).layout.place
    planes = tuple(part.layout.planes[0]._replace(role=role) for role, part in parts.items())
    arrays = tuple(part.arrays[0] for part in parts.values())
    return Operand(layout_of(place, spec, shape, planes, False), arrays)


def bring(grid: Operand, dtype_name: str, home: Place) -> Operand:
    """Copies a grid's bits from another library."""
    bits = carrier(8 * container_bytes(grid.layout.spec.bits))
    copy = array_blueprint(home, bits, grid.shape, dtype_name).allocate()
    cast(grid.plane("codes", bits), copy)
    return copy
