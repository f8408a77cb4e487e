"""Checks of plain arguments. ctypes would wrap or truncate a bad one without a word."""

import math
import numbers
import operator
from collections.abc import Iterable
from ctypes import c_float
from typing import Any

import numpy as np

LARGEST_INT = 2**31 - 1


def is_bool(value: Any) -> bool:
    """Python counts one as a number, but whoever passes it means a switch."""
    return isinstance(value, (bool, np.bool_))


def integer(value: Any, name: str, least: int, most: int = LARGEST_INT) -> int:
    if is_bool(value):
        raise TypeError(f"{name} must be an integer, not bool")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, but it is {number}")
    return number


def seed(value: Any) -> int:
    return integer(value, "seed", 0, 2**64 - 1)


def real(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def positive(value: Any, name: str) -> float:
    """As an f32, since C takes a zero for the default."""
    number = c_float(real(value, name)).value
    if not number > 0:
        raise ValueError(f"{name} must be positive, but it is {number}")
    return number


def seconds(value: Any, name: str) -> float:
    number = real(value, name)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, but it is {number}")
    return number


def shape(value: Any) -> tuple[int, ...]:
    extents = value if isinstance(value, Iterable) else [value]
    return tuple(integer(extent, "each extent of the shape", 0, 2**62) for extent in extents)


def text(value: Any, name: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise ValueError(f"{name} holds a NUL character")
    return value.encode()


def optional_text(value: Any, name: str) -> bytes | None:
    return None if value is None else text(value, name)
