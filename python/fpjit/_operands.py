"""The inputs and results of an operation, each of which is an array or a QTensor."""

from typing import Any

import numpy as np

from ._arrays import ArrayLike, as_operand, is_literal, locate
from ._folded import FoldedQTensor
from ._launch import logical_spec
from ._layout import Blueprint, Operand, array_blueprint, packed_blueprint
from ._numpy import NUMPY
from ._place import Place, Shape
from ._qtensor import QTensor, wrap
from ._spec import Spec, as_spec, spec_of_dtype

# A result in one of these is an array, and in any other spec a QTensor.
ARRAY_FORMATS = {as_spec(name)._format for name in ("f64", "f32", "f16", "bf16", "int32")}


class Opaque:
    """A tensor that can only be read."""

    def __init__(self, operand: Operand) -> None:
        self._operand = operand


def read(value: ArrayLike | QTensor, name: str, home: Place = NUMPY) -> Operand:
    if type(value) is np.ndarray:
        return as_operand(NUMPY, value)
    if type(value) is FoldedQTensor:
        return as_operand(*locate(value._values(), name))
    if isinstance(value, (QTensor, Opaque)):
        return value._operand
    return as_operand(*locate(value, name, home))


def read_together(values: dict[str, ArrayLike | QTensor]) -> tuple[Place, dict[str, Operand]]:
    """Results go to the place of the first value that has one, and so do literals."""
    found = {name: read(value, name) for name, value in values.items() if not is_literal(value)}
    home = next((operand.layout.place for operand in found.values()), NUMPY)
    return home, {name: found.get(name) or read(values[name], name, home) for name in values}


class Result:
    """Where an operation writes, and what it then returns."""

    def __init__(self, operand: Operand, value: Any, array: Any = None) -> None:
        self.operand, self.value, self.array = operand, value, array

    def finish(self) -> Any:
        place, written = self.operand.layout.place, self.operand.arrays[0]
        if self.value is None:
            return place.export(written)
        if self.array is not None and self.array is not written:
            place.assign(self.array, written)
        return self.value


def new_array(place: Place, spec: Spec, shape: Shape) -> Result:
    return Result(array_blueprint(place, spec, shape, None).allocate(), None)


def new_qtensor(blueprint: Blueprint) -> Result:
    operand = blueprint.allocate()
    return Result(operand, wrap(operand))


def new_result(place: Place, spec: Spec, shape: Shape) -> Result:
    if not spec.block and spec._format in ARRAY_FORMATS:
        return new_array(place, spec, shape)
    return new_qtensor(packed_blueprint(place, spec, shape, ()))


def given_result(out: Any, spec: Spec | None, shape: Shape) -> Result:
    """Checks the caller's `out`. A spec says how to round into it."""
    result = given_qtensor(out, spec) if isinstance(out, QTensor) else given_array(out, spec)
    if result.operand.shape != shape:
        raise ValueError(f"out has the shape {result.operand.shape}, but the result has {shape}")
    return result


def given_qtensor(out: QTensor, spec: Spec | None) -> Result:
    if isinstance(out, FoldedQTensor):
        raise TypeError("out holds a convolution's weight as a matrix: write to its .matrix")
    layout = out._operand.layout
    if spec not in (None, logical_spec(layout)):
        raise ValueError(f"out is {out.spec}, but the result is {spec}")
    for array in out._operand.arrays:
        layout.place.claim(array)
    return Result(out._operand, out)


def given_array(out: Any, spec: Spec | None) -> Result:
    if not isinstance(out, np.ndarray) and not hasattr(out, "__dlpack__"):
        raise TypeError(f"out must be an array or a QTensor, not {type(out).__name__}")
    place, array = locate(out, "out")
    name, _ = place.describe_dtype(place.geometry(array)[0])
    if spec and (spec._has_blocks or spec._format != spec_of_dtype(name)._format):
        raise TypeError(f"out is an array of {name}, but the result is {spec.name}")
    place.claim(array)
    return Result(as_operand(place, array, spec), out, array)
