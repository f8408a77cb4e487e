"""The operands of a product, as the stacks of matrices that C takes."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from . import _c
from ._arrays import ArrayLike, as_operand, is_literal, locate
from ._folded import FoldedQTensor
from ._layout import NeedsCopyError, Operand, packed_blueprint, raw_layout
from ._numpy import NUMPY
from ._operands import Opaque
from ._place import PAIRED, Place, Shape
from ._qtensor import QTensor, SwappedQTensor


class Factor(NamedTuple):
    """An array or a QTensor, before it is known how C is to read it."""

    place: Place
    shape: Shape
    value: Any


class Stack(NamedTuple):
    """Matrices one below the other as they are stored. A shared one serves the whole batch."""

    operand: Operand
    is_shared: bool


def locate_factor(value: ArrayLike, name: str, home: Place = NUMPY) -> Factor:
    if type(value) is FoldedQTensor:
        value = value._values()
    if isinstance(value, (QTensor, SwappedQTensor)):
        stored = value if isinstance(value, QTensor) else value.mT
        return Factor(stored._operand.layout.place, value.shape, value)
    if isinstance(value, Opaque):
        return Factor(value._operand.layout.place, value._operand.shape, value)
    place, array = locate(value, name, home)
    dtype, shape, _, _ = place.geometry(array)
    if place.describe_dtype(dtype)[0] == PAIRED:
        return locate_factor(QTensor.from_array(array), name)
    return Factor(place, shape, array)


def locate_factors(a: ArrayLike, b: ArrayLike) -> tuple[Place, Factor, Factor]:
    """Results go to the place of the first that has one, and so do literals."""
    if is_literal(a):
        right = locate_factor(b, "b")
        return right.place, locate_factor(a, "a", right.place), right
    left = locate_factor(a, "a")
    return left.place, left, locate_factor(b, "b", left.place)


def product_shapes(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """Of the batch and of the result, by the rules of NumPy's matmul."""
    if not a or not b:
        raise ValueError(f"a and b each need an axis, but their shapes are {a} and {b}")
    depth = b[-2:][0]
    if a[-1] != depth:
        raise ValueError(f"the shapes {a} and {b} do not multiply: {a[-1]} is not {depth}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of the shapes {a} and {b} do not broadcast") from None
    return batch, batch + a[-2:-1] + b[-2:][1:]


def stack(factor: Factor, batch: Shape, keeps_order: bool = False) -> Stack:
    """It holds a copy only if the matrices do not lie one below the other.

    With keeps_order, an array's stack has every row of the batch, and is not transposed.
    """
    if isinstance(factor.value, SwappedQTensor):
        stored = stack_qtensor(factor.value.mT, batch)
        return Stack(stored.operand.transposed(), stored.is_shared)
    if isinstance(factor.value, QTensor):
        return stack_qtensor(factor.value, batch)
    if isinstance(factor.value, Opaque):
        return Stack(factor.value._operand, True)
    return stack_array(factor.place, factor.value, batch, keeps_order)


def stack_array(place: Place, array: Any, batch: Shape, keeps_order: bool) -> Stack:
    dtype, shape, strides, misalignment = place.geometry(array)
    is_shared = all(n == 1 or step == 0 for n, step in zip(shape[:-2], strides[:-2], strict=True))
    if is_shared and not keeps_order:
        shape, strides = shape[-2:], strides[-2:]
    elif math.prod(shape[:-2]) != math.prod(batch):
        return Stack(as_operand(place, repeated(place, array, (*batch, *shape[-2:]))), False)
    is_shared = len(shape) <= 2
    with suppress(NeedsCopyError):
        layout = raw_layout(place, (dtype, shape, strides, misalignment), None)
        return Stack(Operand(layout, (array,)), is_shared)
    if not keeps_order and not is_shared:
        with suppress(NeedsCopyError):
            layout = raw_layout(
                place, (dtype, swapped(shape), swapped(strides), misalignment), None
            )
            return Stack(Operand(layout, (array,)).transposed(), False)
    return stack_array(place, place.compact(array), batch, keeps_order)


def swapped(axes: Shape) -> Shape:
    return (*axes[:-2], axes[-1], axes[-2])


def repeated(place: Place, array: Any, shape: Shape) -> Any:
    copy = place.empty(shape, place.find_dtype(place.describe_dtype(place.geometry(array)[0])[0]))
    place.assign(copy, array)
    return copy


def stack_qtensor(q: QTensor, batch: Shape) -> Stack:
    own, matrix = q.shape[:-2], q.shape[-2:]
    if math.prod(own) in (1, math.prod(batch)):
        return Stack(q._operand, math.prod(own) == 1)
    layout, parts = q._operand.layout, q.spec._parts
    place = layout.place
    own_rows = {role for role in layout.roles if parts[role].block != (_c.WHOLE, _c.WHOLE)}
    if any(matrix[0] % parts[role].block[0] for role in own_rows):
        raise ValueError(f"the blocks of {q.spec.name} cross the matrices of the shape {q.shape}")
    copy = packed_blueprint(place, layout.spec, (*batch, *matrix), layout.roles).allocate()
    for role, target in zip(layout.roles, copy.arrays, strict=True):
        source = q._stored(role)
        dtype, items, _, _ = place.geometry(source)
        if role in own_rows:
            each = (items[0] // math.prod(own), items[1])
            source = place.view(source, dtype, (*own, *each))
            target = place.view(target, dtype, (*batch, *each))
        place.assign(target, source)
    return Stack(copy, False)
