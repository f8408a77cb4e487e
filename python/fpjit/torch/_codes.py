"""A weight's codes in one buffer of bytes, and the form that says what lies where in it."""

import json
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .. import _c, _context
from .._casts import dequantize
from .._context import CACHED
from .._graph import cast_graph
from .._launch import Launch, ir_type
from .._layout import Layout, Operand, Plane, fold, layout_of, packed_blueprint
from .._operands import Opaque
from .._pieces import as_signed, concatenate
from .._place import Place, Shape
from .._prepack import CACHE_LINE, prepack
from .._qtensor import QTensor, wrap
from .._spec import WRITTEN, as_spec, roles_of
from .._torch import torch_place
from ._threads import place_of


def plane_name(role: str) -> str:
    """As QTensor has it."""
    return "scale_codes" if role == "scales" else role


class Form(NamedTuple):
    """Ops take it as text. Each of a stack's matrices is a part, if the blocks allow that."""

    spec: str  # With a key for each plane.
    shape: Shape  # With a row for each output.
    is_prepacked: bool
    parts: list[list[list[int]]]  # The kind, start and size of each plane of each.

    def text(self) -> str:
        return json.dumps(self)

    @property
    def plane_names(self) -> list[str]:
        return [plane_name(role) for role in roles_of(as_spec(self.spec))]

    @property
    def is_cut(self) -> bool:
        """Blocks or rotated runs that span two matrices keep a stack in one part."""
        has_rows = len(self.shape) == 3 and math.prod(self.shape) > 0
        return self.is_prepacked and has_rows and self.shape[1] % self.row_group == 0

    @property
    def row_group(self) -> int:
        return as_spec(self.spec)._row_group

    def layout(self, place: Place, part: int) -> Layout:
        spec, shape = as_spec(self.spec), fold(self.shape[1:] if self.is_cut else self.shape)
        facts = zip(roles_of(spec), self.parts[part], strict=True)
        planes = tuple(Plane(role, kind, 0, 0, 0, size, 0) for role, (kind, _, size) in facts)
        return layout_of(place, spec, shape, planes, False)


@lru_cache(CACHED)
def parse_form(text: str) -> Form:
    spec, shape, is_prepacked, parts = json.loads(text)
    return Form(spec, tuple(shape), is_prepacked, parts)


def as_tensor(array: Any) -> Tensor:
    # NumPy's arrays may be read-only, which from_dlpack refuses. It makes any tensor a plain one.
    return torch.tensor(array) if isinstance(array, np.ndarray) else from_dlpack(array)


def spec_of(q: QTensor) -> str:
    return str(ir_type(q._operand.layout))


def planes_of(q: QTensor) -> dict[str, Tensor]:
    return {plane_name(role): as_tensor(q._export(role)) for role in q._operand.layout.roles}


def of_planes(spec: str, shape: Shape, planes: dict[str, Tensor]) -> QTensor:
    if as_spec(spec).is_written:
        return QTensor(spec, shape, {name.removeprefix(WRITTEN): x for name, x in planes.items()})
    return QTensor(spec, shape, **planes)


def device_of(planes: dict[str, Tensor]) -> torch.device:
    return next(iter(planes.values())).device


def reshaped(q: QTensor, shape: Shape) -> QTensor:
    return of_planes(spec_of(q), shape, planes_of(q))


def blank_planes(form: Form, device: Any) -> dict[str, Tensor]:
    blueprint = packed_blueprint(torch_place("cpu", 0), as_spec(form.spec), form.shape, ())
    arrays = zip(form.plane_names, blueprint.arrays, strict=True)
    return {name: torch.zeros(shape, dtype=dtype, device=device) for name, (shape, dtype) in arrays}


def part_planes(q: QTensor, is_prepacked: bool) -> list[tuple[int, Tensor]]:
    if not is_prepacked:
        return [
            (_c.LAYOUT_DENSE, x.contiguous().view(-1).view(torch.uint8))
            for x in planes_of(q).values()
        ]
    operand = prepack(reshaped(q, fold(q.shape)).T)._operand
    planes = zip(operand.layout.planes, operand.arrays, strict=True)
    return [(plane.kind, array[: plane.bytes]) for plane, array in planes]


@_context.holds_kernels
def copy_launch(source: Layout, target: Layout) -> Launch:
    return Launch(cast_graph(source.spec, []), [source], [target])


class Codes(NamedTuple):
    data: Tensor
    form: Form

    @staticmethod
    # A backward pass could not save a buffer that was made in inference mode.
    @torch.inference_mode(False)
    def of(form: Form, planes: dict[str, Tensor]) -> "Codes":
        """Copies plain planes into the order that their device reads best."""
        device = device_of(planes)
        if device.type == "meta":
            size = sum(plane.nbytes for plane in planes.values())
            data = torch.empty(size, dtype=torch.uint8, device=device)
            return Codes(data, form._replace(parts=[]))
        q = of_planes(form.spec, form.shape, planes)
        matrices = [q[i] for i in range(form.shape[0])] if form.is_cut else [q]
        parts: list[list[list[int]]] = []
        pieces, end = [], 0
        for matrix in matrices:
            parts.append(part := [])
            for kind, piece in part_planes(matrix, form.is_prepacked):
                part.append([kind, end, len(piece)])
                pieces += [piece, piece.new_zeros(-len(piece) % CACHE_LINE)]
                end += len(piece) + len(pieces[-1])
        return Codes(torch.cat(pieces), form._replace(parts=parts))

    def operand(self, part: int) -> Operand:
        arrays = tuple(self.data[start : start + size] for _, start, size in self.form.parts[part])
        return Operand(self.form.layout(place_of(self.data), part), arrays)

    def planes(self) -> dict[str, Tensor]:
        """A copy of the plain ones."""
        form = self.form
        if self.data.is_meta:
            return blank_planes(form, "meta")
        copies = []
        for source in map(self.operand, range(len(form.parts))):
            layout = source.layout
            copy = packed_blueprint(layout.place, layout.spec, layout.shape, ()).allocate()
            copy_launch(layout, copy.layout).run(source.arrays + copy.arrays, None)
            copies.append(wrap(copy))
        return planes_of(copies[0] if len(copies) == 1 else concatenate(copies))

    def values(self, dtype: torch.dtype) -> Tensor:
        found = self.data.new_empty(self.form.shape, dtype=dtype)
        for part, out in enumerate(found if self.form.is_cut else [found]):
            source = self.operand(part)
            dequantize(Opaque(source), out=out.view(source.shape))
        return found

    def rows(self, indexes: Tensor, dtype: torch.dtype) -> Tensor:
        """Decodes only what those rows of a matrix need."""
        form = self.form
        (height, width), group, indexes = form.shape, form.row_group, indexes.flatten().long()
        if not len(indexes):
            return self.data.new_empty((0, width), dtype=dtype)
        if not 0 <= indexes.min() <= indexes.max() < height:
            raise IndexError(f"an index is out of the range of a table of {height} rows")
        if form.is_prepacked or group > height:
            return self.values(dtype)[indexes]
        groups, places = torch.unique(indexes // group, return_inverse=True)
        # Copies of the last row fill a last block that is short.
        needed = groups[:, None] * group + torch.arange(group, device=indexes.device)
        needed, planes = needed.flatten().clamp(max=height - 1), self.plain_views()
        spec = as_spec(form.spec)
        for role in roles_of(spec):
            part, plane = spec._parts[role], planes[plane_name(role)]
            if not part.is_shared_by_rows:
                (block, _), (table, _) = part.block, part.table
                chosen = needed[::block, None] // block * table + torch.arange(table).to(needed)
                picked = as_signed(place_of(plane), plane)[chosen.flatten()]
                planes[plane_name(role)] = picked.view(plane.dtype)
        values: Tensor = dequantize(of_planes(form.spec, (len(needed), width), planes), dtype=dtype)
        return values[places * group + indexes % group]

    def plain_views(self) -> dict[str, Tensor]:
        source = self.operand(0)
        blueprint = packed_blueprint(source.layout.place, source.layout.spec, self.form.shape, ())
        facts = zip(self.form.plane_names, source.arrays, blueprint.arrays, strict=True)
        return {name: array.view(dtype).view(shape) for name, array, (shape, dtype) in facts}
