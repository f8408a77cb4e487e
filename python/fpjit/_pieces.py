"""Parts of QTensors, and QTensors joined. Codes and scales are moved, and never rounded again."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _c, _checks
from ._foreign import Foreign
from ._layout import fold, holds_streams, plane_dtype_name, plane_shape
from ._numpy import NUMPY
from ._operators import operations
from ._place import Place, Shape
from ._qtensor import QTensor, of_roles, restore
from ._spec import carrier

Indexes = NDArray[np.int64]


def working_place(q: QTensor) -> Place:
    """DLPack has no way to index, so other libraries' tensors go through the host."""
    place = q._operand.layout.place
    return NUMPY if isinstance(place, Foreign) else place


def as_signed(place: Place, array: Any) -> Any:
    """PyTorch cannot index all of its unsigned types."""
    return array.view(place.find_dtype(f"int{8 * array.itemsize}"))


def planes_of(q: QTensor) -> dict[str, Any]:
    place, layout = working_place(q), q._operand.layout
    planes = {role: q._stored(role) for role in layout.roles}
    if place is not layout.place:
        planes = {role: layout.place.download(array) for role, array in planes.items()}
    return {role: as_signed(place, array) for role, array in planes.items()}


def rebuild(like: QTensor, shape: Shape, signed: dict[str, Any]) -> QTensor:
    place, home, spec = working_place(like), like._operand.layout.place, like.spec
    planes = {
        role: array.view(place.find_dtype(plane_dtype_name(role, spec)))
        for role, array in signed.items()
    }
    if place is not home:
        return restore(home, spec, shape, {role: array.copy() for role, array in planes.items()})
    return of_roles(place, spec, shape, planes)


def check_plain(q: Any) -> None:
    if type(q) is not QTensor:
        hint = ": take its .matrix" if isinstance(q, QTensor) else ""
        raise TypeError(f"this needs a QTensor, not a {type(q).__name__}{hint}")


def split_key(key: Any, rank: int) -> tuple[tuple[Any, ...], slice]:
    """The index of the leading axes, and that of the last."""
    items = list(key) if isinstance(key, tuple) else [key]
    items = [item.cpu().numpy() if hasattr(item, "cpu") else item for item in items]
    named = sum(
        np.ndim(item) if np.asarray(item).dtype == bool else 1
        for item in items
        if item is not None and item is not ...
    )
    if named > rank or rank == 0:
        raise IndexError(f"too many indexes for a QTensor of rank {rank}")
    gap = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[gap : gap + 1] = [slice(None)] * (rank - named)
    if not isinstance(items[-1], slice):
        raise TypeError("a QTensor's last axis takes only a slice: dequantize it for single values")
    return tuple(items[:-1]), items[-1]


def check_runs(indexes: Indexes, run: int, axis: str, what: str) -> None:
    places = np.arange(len(indexes))
    starts = indexes[places // run * run]
    if (starts % run).any() or (indexes != starts + places % run).any():
        raise ValueError(f"the {axis} must be {what} of {run}: dequantize it first")


def entries_of(indexes: Indexes, block: int, table: int, axis: str) -> Indexes:
    """The old entry of a plane for each new one."""
    blocks: Indexes = indexes[::block] // block
    if (blocks[np.arange(len(indexes)) // block] != indexes // block).any():
        raise ValueError(f"the {axis} must keep to the blocks of {block}: dequantize it first")
    return (blocks[:, None] * table + np.arange(table)).flatten()


def as_index(indexes: Indexes) -> Any:
    """A slice if that will do, since it shares memory."""
    start = int(indexes[0]) if len(indexes) else 0
    is_range = (indexes == start + np.arange(len(indexes))).all()
    return slice(start, start + len(indexes)) if is_range else indexes


def take_codes(q: QTensor, role: str, rows: Any, columns: Indexes) -> Any:
    """`rows` has the packed rows that were chosen."""
    bits, index = q.spec._parts[role].bits, as_index(columns)
    width = plane_shape(role, q.spec, q.shape)[-1]
    if isinstance(index, slice):
        ends_on_a_byte = index.stop == width or index.stop * bits % 8 == 0
        if index.start * bits % 8 == 0 and ends_on_a_byte:
            return rows[:, index.start * bits // 8 : -(-index.stop * bits // 8)]
    place = working_place(q)
    packed = rows.view(place.find_dtype("uint8"))
    codes = QTensor(carrier(bits), (len(rows), width), packed).unpack()
    chosen = as_signed(place, codes)[:, columns].view(codes.dtype)
    return as_signed(place, QTensor.from_array(chosen, carrier(bits))._stored("codes"))


def take(q: QTensor, key: Any) -> QTensor:
    check_plain(q)
    leading, last = split_key(key, q.ndim)
    (height, width), info = fold(q.shape), q.spec._info
    chosen = np.asarray(np.arange(height).reshape(q.shape[:-1])[leading])
    rows, columns = chosen.flatten(), np.arange(width)[last].copy()
    for indexes, axis in ((rows, "rows"), (columns, "columns")):
        run = getattr(info, f"rotate_{axis}")
        if len(indexes) % run:
            raise ValueError(f"the {axis} must be whole rotated runs of {run}: dequantize it first")
        check_runs(indexes, run, axis, "whole rotated runs")
        check_runs(indexes, getattr(info, f"period_{axis}") or 1, axis, "the decoder's runs")
    planes = planes_of(q)
    for role, plane in planes.items():
        part = q.spec._parts[role]
        if part.block == (_c.WHOLE, _c.WHOLE):
            continue
        down = as_index(entries_of(rows, part.block[0], part.table[0], "rows"))
        along = entries_of(columns, part.block[1], part.table[1], "columns")
        if holds_streams(role):
            planes[role] = take_codes(q, role, plane[down], along)
        else:
            planes[role] = plane[down][:, as_index(along)]
    return rebuild(q, (*chosen.shape, len(columns)), planes)


def check_alike(tensors: list[QTensor], axis: int) -> None:
    def facts(q: QTensor) -> dict[str, Any]:
        layout = q._operand.layout
        return {
            "spec": q.spec,
            "library and device": (layout.place.library, q.device),
            "planes": layout.roles,
            "other axes": (q.shape[:axis], q.shape[axis + 1 :]),
        }

    for q in tensors:
        for name, fact in facts(q).items():
            if fact != (wanted := facts(tensors[0])[name]):
                raise ValueError(f"the tensors must have the same {name}, not {wanted} and {fact}")


def concatenate(tensors: Iterable[QTensor], *, axis: int = 0) -> QTensor:
    """Joins QTensors along any axis but the last, with the very values that they have."""
    tensors = list(tensors)
    if not tensors:
        raise ValueError("there is no tensor to concatenate")
    for q in tensors:
        check_plain(q)
    first = tensors[0]
    axis = _checks.integer(axis, "axis", -first.ndim)
    axis += first.ndim if axis < 0 else 0
    if axis >= first.ndim - 1:
        raise ValueError(f"QTensors join along rows, which axis {axis} of {first.shape} is not")
    check_alike(tensors, axis)
    shape = (*first.shape[:axis], sum(q.shape[axis] for q in tensors), *first.shape[axis + 1 :])
    tensors = [q for q in tensors if fold(q.shape)[0]] or [first]

    # Each tensor gives a stretch of rows to each index of the axes before.
    groups, unit = math.prod(shape[:axis]), first.spec._row_group
    for q in tensors if groups > 1 else tensors[:-1]:
        if len(tensors) > 1 and math.prod(q.shape[axis:-1]) % unit:
            raise ValueError(f"the shape {q.shape} ends within a block or run of {unit} rows")
    parts, library = [planes_of(q) for q in tensors], getattr(working_place(first), "torch", np)
    joined = dict(parts[0])
    for role in joined if len(parts) > 1 else ():
        arrays = [planes[role] for planes in parts]
        if first.spec._parts[role].is_shared_by_rows:
            if not all(bool((array == arrays[0]).all()) for array in arrays):
                raise ValueError(
                    f"all rows share the {role} of {first.spec.name}, but these differ"
                )
            continue
        width = arrays[0].shape[1]
        stretches = [array.reshape(groups, len(array) // groups, width) for array in arrays]
        joined[role] = library.concatenate(stretches, 1).reshape(sum(map(len, arrays)), width)
    return rebuild(first, shape, joined)


operations["[]"] = take
