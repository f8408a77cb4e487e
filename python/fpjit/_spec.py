"""Specs, and the dtypes that stand for them."""

from __future__ import annotations

import math
import os
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from . import _c, _checks, _context

# A Spec, a spec string, or a dtype of NumPy, ml_dtypes or PyTorch.
SpecLike: TypeAlias = Any

MOST_LISTED_BITS = 24

# The spec's word for each value of Spec.block that has a None.
WHOLE_BLOCKS = {(None, None): "tensor", (1, None): "row", (None, 1): "col"}

# Equal specs are one object, so that the caches of the hot path compare them by identity.
living: WeakValueDictionary[str, Spec] = WeakValueDictionary()
# By whatever a caller named them with. It is emptied when it is full.
recent: dict[Any, Spec] = {}
MOST_RECENT = 256
interning = threading.RLock()
os.register_at_fork(
    before=interning.acquire, after_in_parent=interning.release, after_in_child=interning.release
)


# The fields of an fpjit_tensor. A written format's roles are WRITTEN and a plane's name.
ROLES = ("codes", "scales", "zeros", "tensor_scale")
WRITTEN, MOST_PLANES = "planes.", 8


class Part(NamedTuple):
    """A plane that a tensor of some spec may have."""

    slot: int
    spec: str
    bits: int
    block: tuple[int, int]
    table: tuple[int, int]

    @property
    def is_shared_by_rows(self) -> bool:
        return self.block[0] == _c.WHOLE


class Spec:
    """A format, how values round into it and how they are scaled, such as "e3m1:bias=5"."""

    __slots__ = ("__weakref__", "_format", "_handle", "_info", "_parts", "_text")
    _format: tuple[Any, ...]
    _handle: _c.Owned
    _info: _c.SpecInfo
    _parts: dict[str, Part]
    _text: str

    def __new__(cls, spec: SpecLike) -> Spec:
        return as_spec(spec)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Spec({self._text!r})" if self._text == self.name else f"<fpjit.Spec {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self._text,)

    @property
    def bits(self) -> int:
        """Of one code. For a written format, of all the planes that have an entry for each."""
        if not self.is_written:
            return int(self._info.bits)
        return sum(part.bits for part in self._parts.values() if part.block == (1, 1))

    @property
    def bits_per_value(self) -> float:
        """With all planes, if rows and columns are long."""
        return float(self._info.bits_per_value)

    @property
    def name(self) -> str:
        """As str() gives it, but with a written format's name in place of its definition."""
        return str(_c.spec_name(self._handle).decode())

    @property
    def is_written(self) -> bool:
        return bool(self._info.definition)

    @property
    def planes(self) -> dict[str, Spec]:
        """The spec of one entry of each plane, by the plane's name."""
        return {
            role.removeprefix(WRITTEN): as_spec(self._parts[role].spec) for role in roles_of(self)
        }

    @property
    def _has_blocks(self) -> bool:
        return bool(self._info.scale or self._info.definition)

    @property
    def _compares_errors(self) -> bool:
        """Whether it chooses each scale from several."""
        return not self.is_written and ("rule=mse" in self._text or "peak=(" in self._text)

    @property
    def _row_group(self) -> int:
        """So many rows decode only together, apart from planes that all rows share."""
        rows = (part.block[0] for part in self._parts.values() if not part.is_shared_by_rows)
        return math.lcm(*rows, self._info.rotate_rows, self._info.period_rows or 1)

    @property
    def _rounded_rows(self) -> int:
        """So many rows round only together. It is WHOLE for all of them."""
        rows = (self._parts[role].block[0] for role in roles_of(self))
        return min(math.lcm(*rows, self._row_group, self._info.encoded_rows or 1), _c.WHOLE)

    @property
    def exponent_bits(self) -> int:
        """0 for an integer or a table."""
        return int(self._info.exponent_bits)

    @property
    def mantissa_bits(self) -> int:
        """0 for an integer or a table."""
        return int(self._info.mantissa_bits)

    @property
    def bias(self) -> int:
        return int(self._info.bias)

    @property
    def max(self) -> float:
        """The largest finite value of one code, before any scaling."""
        return float(self._info.largest)

    @property
    def min(self) -> float:
        """The lowest finite value."""
        return float(self._info.lowest)

    @property
    def least_positive(self) -> float:
        return float(self._info.least_positive)

    @property
    def least_normal(self) -> float | None:
        return float(self._info.least_normal) or None

    @property
    def is_integer(self) -> bool:
        return bool(self._info.is_integer)

    @property
    def is_signed(self) -> bool:
        return bool(self._info.is_signed)

    @property
    def is_stochastic(self) -> bool:
        return bool(self._info.is_stochastic)

    @property
    def has_nan(self) -> bool:
        return bool(self._info.has_nan)

    @property
    def has_infinity(self) -> bool:
        return bool(self._info.has_infinity)

    @property
    def has_zeros(self) -> bool:
        """Whether each block has a zero point."""
        return bool(self._info.has_zeros)

    @property
    def has_tensor_scale(self) -> bool:
        return bool(self._info.has_tensor_scale)

    @property
    def block(self) -> tuple[int | None, int | None] | None:
        """The rows and columns that share a scale, with None for all. None if it is unscaled."""
        if not self._info.scale:
            return None
        rows, columns = self._info.block_rows, self._info.block_columns
        return None if rows == _c.WHOLE else rows, None if columns == _c.WHOLE else columns

    @property
    def element(self) -> Spec:
        """The spec of one code, with no scaling."""
        return as_spec(self._info.element.decode())

    @property
    def scale(self) -> Spec | None:
        """The spec of one scale. None if it is unscaled."""
        return as_spec(self._info.scale.decode()) if self._info.scale else None

    @property
    def values(self) -> NDArray[np.float32]:
        """The value of each code before any scaling, indexed by the code."""
        if self.is_written:
            raise ValueError(f"the values of {self.name} depend on all its planes")
        if self.bits > MOST_LISTED_BITS:
            raise ValueError(f"{self} has 2^{self.bits} codes, which are too many to list")
        codes = np.arange(1 << self.bits, dtype=f"uint{8 * container_bytes(self.bits)}")
        values, element = np.empty(codes.shape, np.float32), self.element
        _c.dequantize(_context.current, as_row(codes, element), as_row(values, F32), None)
        values.flags.writeable = False
        return values


def as_row(array: NDArray[Any], spec: Spec) -> _c.Tensor:
    codes = _c.Plane(
        array.ctypes.data, array.nbytes, 0, _c.LAYOUT_STRIDED, array.nbytes, array.itemsize
    )
    return _c.Tensor(spec=spec._handle.address, rows=1, columns=array.size, codes=codes)


def container_bytes(bits: int) -> int:
    return next(size for size in (1, 2, 4, 8) if bits <= 8 * size)


def from_handle(handle: _c.Owned) -> Spec:
    spec = object.__new__(Spec)
    spec._handle, spec._text = handle, _c.spec_text(handle).decode()
    spec._info = info = _c.SpecInfo()
    _c.spec_describe(handle, info)
    # What gives a code its value, apart from how values are rounded and scaled.
    spec._format = (
        (info.bits, info.exponent_bits, info.mantissa_bits, info.bias, info.nan),
        (info.is_integer, info.is_signed, info.has_zero),
        tuple(info.table[: info.table_size]),
        info.definition,
    )
    spec._parts = {}
    for slot in range(MOST_PLANES):
        _c.spec_plane(handle, slot, plane := _c.PlaneInfo())
        if plane.name:
            spec._parts[(WRITTEN if info.definition else "") + plane.name.decode()] = Part(
                slot,
                plane.spec.decode(),
                plane.bits,
                (plane.block_rows, plane.block_columns),
                (plane.table_rows, plane.table_columns),
            )
    with interning:
        return living.setdefault(spec._text, spec)


def roles_of(spec: Spec) -> tuple[str, ...]:
    """Of the planes that every tensor of the spec has."""
    has = {"zeros": spec._info.has_zeros, "tensor_scale": spec._info.has_tensor_scale}
    return tuple(role for role in spec._parts if has.get(role, True))


def dtype_name(dtype: Any) -> str:
    """The libraries agree on these names, and the C library knows them as specs."""
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, np.dtype):
        return dtype.name
    if dtype is float or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return np.dtype(dtype).name
    if isinstance(dtype, type) and isinstance(own := getattr(dtype, "dtype", None), np.dtype):
        return own.name  # As JAX's scalar types have.
    raise TypeError(f"a spec is a Spec, a str or a dtype, not {dtype!r}")


def parse(text: str) -> Spec:
    return from_handle(_c.Owned(_c.spec_free, _c.spec_parse, _checks.text(text, "the spec")))


def define(source: str | os.PathLike[str]) -> Spec:
    """Makes a spec from a format's definition, or from the file at a pathlib path."""
    if isinstance(source, os.PathLike):
        try:
            return define_encoded(Path(source).read_bytes())
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    return define_encoded(_checks.text(source, "the definition"))


def define_encoded(text: bytes) -> Spec:
    return from_handle(_c.Owned(_c.spec_free, _c.spec_define, text, len(text)))


def spec_of_dtype(name: str) -> Spec:
    try:
        return as_spec(name)
    except ValueError:
        raise TypeError(
            f"the dtype {name} is no format that fpjit knows: it takes floats of up to 64 bits, "
            "integers of up to 16 bits, and int32"
        ) from None


def as_spec(spec: SpecLike) -> Spec:
    if type(spec) is Spec:
        return spec
    try:
        return recent[spec]
    except (KeyError, TypeError):
        pass
    found = parse(spec) if isinstance(spec, str) else spec_of_dtype(dtype_name(spec))
    if len(recent) >= MOST_RECENT:
        recent.clear()
    recent[spec] = found
    return found


def with_key(spec: Spec, key: str) -> Spec:
    return as_spec(f"{spec}{',' if ':' in spec.name else ':'}{key}")


def zero_spec(spec: Spec) -> Spec:
    """The spec of one zero point."""
    if not spec._info.zero:
        raise ValueError(f"zero points need a scaled integer format, but the spec is {spec}")
    return as_spec(spec._info.zero.decode())


def carrier(bits: int) -> Spec:
    """A format whose cast to itself changes no code, which makes that cast a copy of bits."""
    if bits in (32, 64):
        return as_spec("int32" if bits == 32 else "f64")
    if bits <= 16:
        return as_spec(f"uint{bits}")
    mantissa_bits = min(bits - 2, 23)
    return as_spec(f"e{bits - 1 - mantissa_bits}m{mantissa_bits}:nan=none")


F32 = as_spec("f32")
