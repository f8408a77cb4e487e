"""Python's and NumPy's protocols, for the tensors that are no arrays."""

from collections.abc import Callable
from typing import Any, NoReturn

# What the operators call. The modules that build on these tensors fill it in.
operations: dict[str, Callable[[Any, Any], Any]] = {}


class Encoded:
    """It multiplies with @, and never turns into an array unasked."""

    __slots__ = ()
    # So that NumPy leaves `array @ self` to __rmatmul__.
    __array_ufunc__ = None

    def __matmul__(self, other: Any) -> Any:
        return operations["@"](self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return operations["@"](other, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} is no array: fpjit.dequantize gives its values")
