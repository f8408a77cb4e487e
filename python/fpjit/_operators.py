"""Python's and NumPy's protocols, for the tensors that are no arrays."""

from typing import Any, NoReturn


class Encoded:
    """It multiplies with @, and never turns into an array unasked."""

    __slots__ = ()
    # So that NumPy leaves `array @ self` to __rmatmul__.
    __array_ufunc__ = None

    def __matmul__(self, other: Any) -> Any:
        from ._matmul import matmul  # It is built on this module.

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        from ._matmul import matmul

        return matmul(other, self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} is no array: fpjit.dequantize gives its values")
