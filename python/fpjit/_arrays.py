"""Turns whatever the caller calls an array into an operand."""

import sys
from typing import Any, TypeAlias

import numpy as np

from ._foreign import locate_producer
from ._layout import NeedsCopyError, Operand, raw_layout
from ._numpy import NUMPY
from ._place import Place
from ._spec import Spec
from ._torch import locate_tensor

# A NumPy array, a PyTorch tensor, a DLPack producer, a number or nested lists of numbers.
ArrayLike: TypeAlias = Any


def is_literal(value: Any) -> bool:
    """Such a value belongs to no library, and goes wherever the other arguments are."""
    return isinstance(value, (list, tuple, range, int, float, np.generic))


def convert_literal(value: Any, name: str) -> Any:
    """Python's numbers become f64, so that a cast rounds them only once."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None
    if array.dtype.kind in "OSUcb":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}")
    return array.astype(np.float64) if array.dtype.kind in "iu" else array


def locate(value: ArrayLike, name: str, home: Place = NUMPY) -> tuple[Place, Any]:
    if isinstance(value, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(value, masked.MaskedArray):
            raise TypeError(f"{name} is a masked array: fill it first")
        return NUMPY, np.asarray(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return locate_tensor(value)
    if is_literal(value):
        array = convert_literal(value, name)
        if not home.is_gpu:
            return NUMPY, array
        return home, home.literal(array.astype(np.float64))
    if hasattr(value, "__dlpack__"):
        return locate_producer(value)
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array, a list or a number, not {type(value).__name__}")
    return NUMPY, array


def as_operand(place: Place, array: Any, spec: Spec | None = None) -> Operand:
    """It holds a copy if C cannot read the array as it lies."""
    try:
        return Operand(raw_layout(place, place.geometry(array), spec), (array,))
    except NeedsCopyError:
        array = place.compact(array)
    return as_operand(place, array, spec)
