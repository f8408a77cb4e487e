"""Scales, zero points and tensor scales that the caller supplies."""

import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from . import _c, _checks
from ._arrays import ArrayLike, as_operand, is_literal, locate
from ._launch import cast, conversion_to_array
from ._layout import (
    Operand,
    array_blueprint,
    fold,
    layout_of,
    plane_dtype_name,
    plane_shape,
)
from ._numpy import NUMPY
from ._place import Place, Shape, check_together
from ._spec import F32, Spec, as_spec, container_bytes, with_key, zero_spec

# The key of a spec that a caller who passes True or False is after.
SWITCHES = {
    "scales": "block",
    "scale_codes": "block",
    "zeros": "zeros=yes or no",
    "tensor_scale": "tensor_scale=yes or no",
}


def refuse_switch(values: ArrayLike, name: str) -> None:
    if _checks.is_bool(values):
        raise TypeError(
            f"{name} takes numbers, not {values}: to turn that on or off, use the spec's key "
            + SWITCHES[name]
        )


def refuse_grids(spec: Spec) -> NoReturn:
    raise ValueError(f"{spec.name} is a written format, which has only planes of its own")


def spec_for_grids(spec: Spec, *grids: ArrayLike) -> Spec:
    """One scale or zero point for a spec that has no block means block=tensor."""
    given = [grid for grid in grids if grid is not None]
    if given and spec.is_written:
        refuse_grids(spec)
    if spec.block or not given:
        return spec
    if any(math.prod(np.shape(grid)) != 1 for grid in given if not hasattr(grid, "__dlpack__")):
        raise ValueError(f"{spec} has no block, so it takes only one scale and one zero point")
    return with_key(spec, "block=tensor")


def grid_spec(role: str, spec: Spec) -> Spec:
    if spec.is_written:
        refuse_grids(spec)
    if role == "zeros":
        return zero_spec(spec)
    if not spec.scale:
        raise ValueError(f"{role} needs a scaled spec, but {spec} has no block")
    return spec.scale if role == "scales" else F32


def fit(grid: Operand, shape: Shape, name: str) -> Operand:
    """The same entries in that shape. One number fills it, and a vector may be a column."""
    old, (rows, columns) = grid.layout, fold(shape)
    plane, given = old.planes[0], fold(old.shape)
    if given == (1, 1) != (rows, columns) and not old.shape:
        plane = plane._replace(kind=_c.LAYOUT_STRIDED, row_stride=0, column_stride=0)
    elif (
        len(old.shape) == 1
        and given == (1, rows)
        and columns == 1
        and plane.kind == _c.LAYOUT_STRIDED
    ):
        plane = plane._replace(row_stride=plane.column_stride, column_stride=0)
    elif given != (rows, columns):
        raise ValueError(f"{name} must have the shape {shape}, but has {old.shape}")
    return Operand(layout_of(old.place, old.spec, shape, (plane,), False), grid.arrays)


def convert(grid: Operand, role: str, spec: Spec, home: Place) -> Operand:
    """A dense copy in the plane's own format."""
    dtype = plane_dtype_name(role, spec)
    copy = array_blueprint(home, grid_spec(role, spec), grid.shape, dtype).allocate()
    cast(grid, copy)
    return copy


def refuse_capture(place: Place, name: str, better: str) -> None:
    if place.is_capturing():
        raise ValueError(
            f"checking {name} would wait for the GPU, which a capture forbids: make it {better}"
        )


def read_numbers(values: ArrayLike, role: str, home: Place) -> Operand:
    place, array = locate(values, role, home)
    check_together([home, place])
    dtype, _, _, _ = place.geometry(array)
    if place.describe_dtype(dtype)[0] == "int64":  # C has no such format, so it goes as a list.
        refuse_capture(place, role, "a float, or an integer of up to 32 bits")
        place, array = locate(place.download(array).tolist(), role, home)
    return as_operand(place, array)


def host_values(grid: Operand) -> NDArray[np.float64]:
    [values] = conversion_to_array(grid.layout, None, as_spec("f64")).run(grid, None)
    return grid.layout.place.download(values)


def check_zeros(given: ArrayLike, grid: Operand, stored: Spec) -> None:
    """A cast would round or saturate a bad zero point without a word."""
    if is_literal(given):
        values = np.asarray(given, np.float64)
    else:
        refuse_capture(grid.layout.place, "zeros", f"an array of {stored}")
        values = host_values(grid)
    if not np.array_equal(values, np.rint(values).clip(stored.min, stored.max)):
        raise ValueError(f"zeros must be integers from {stored.min:.0f} to {stored.max:.0f}")


def read_grid(values: ArrayLike, role: str, spec: Spec, shape: Shape, home: Place) -> Operand:
    """The values as that plane of a tensor, with no copy if they are in its format."""
    refuse_switch(values, role)
    wanted = grid_spec(role, spec)
    grid = fit(read_numbers(values, role, home), plane_shape(role, spec, shape), role)
    if grid.layout.spec._format == wanted._format:
        return grid
    if role == "zeros":
        check_zeros(values, grid, wanted)
    return convert(grid, role, spec, home)


def read_importance(values: ArrayLike, x: Operand) -> Operand:
    """It broadcasts against x as in NumPy."""
    home = x.layout.place
    given = read_numbers(values, "importance", home)
    refuse_capture(home, "importance", "before the capture")
    found = host_values(given)
    if not (np.isfinite(found) & (found >= 0)).all():
        raise ValueError("importance must be finite, and not negative")
    if len(given.shape) > len(x.shape) or any(
        own not in (1, size) for own, size in zip(given.shape[::-1], x.shape[::-1], strict=False)
    ):
        raise ValueError(f"importance has the shape {given.shape}, which does not fit {x.shape}")
    # Only the ratios count, and these cannot overflow an f32 sum.
    if found.any() and not 2.0**-32 < found.max() < 2.0**32:
        found = np.ldexp(found, -np.frexp(found.max())[1])
    if fold(given.shape)[0] != 1:
        found = np.broadcast_to(found, (*x.shape[:-1], given.shape[-1]))
    return as_operand(home, home.upload(np.ascontiguousarray(found, np.float32)))


def read_scale_codes(codes: ArrayLike, spec: Spec, shape: Shape, home: Place) -> Operand:
    refuse_switch(codes, "scale_codes")
    wanted = grid_spec("scales", spec)
    place, array = locate_codes(codes, "scale_codes", container_bytes(wanted.bits), home)
    check_together([home, place])
    if not codes_fit(place, array, wanted):
        raise ValueError(f"scale_codes must fit the {wanted.bits} bits of {wanted}")
    return fit(as_operand(place, array, wanted), plane_shape("scales", spec, shape), "scale_codes")


def codes_fit(place: Place, unsigned: Any, spec: Spec) -> bool:
    """Kernels ignore an item's spare bits."""
    if spec.bits == 8 * container_bytes(spec.bits):
        return True
    refuse_capture(place, f"the codes of {spec}", "before the capture")
    return int(place.download(unsigned).max(initial=0)) >> spec.bits == 0


def locate_codes(codes: ArrayLike, name: str, size: int, home: Place = NUMPY) -> tuple[Place, Any]:
    """Finds an array of unsigned integers of that many bytes."""
    wanted = f"uint{8 * size}"
    if is_literal(codes):
        given = np.asarray(codes)
        if given.size and (given.dtype.kind not in "iu" or (given != given.astype(wanted)).any()):
            raise ValueError(f"{name} must be integers that fit {wanted}")
        return home, home.literal(given.astype(wanted))
    place, array = locate(codes, name)
    found, _ = place.describe_dtype(place.geometry(array)[0])
    if found != wanted:
        raise TypeError(f"{name} must be {wanted}, not {found}")
    return place, array
