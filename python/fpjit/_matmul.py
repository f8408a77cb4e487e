"""Products of tensors in any two specs."""

from ctypes import c_float, pointer
from typing import Any

from . import _c, _checks
from ._arrays import ArrayLike
from ._launch import call, seed_pointer
from ._operands import Result, given_result, new_array, new_result, read, read_together
from ._place import Place, Shape
from ._qtensor import QTensor
from ._spec import F32, Spec, SpecLike, as_spec


def matmul(
    a: ArrayLike | QTensor,
    b: ArrayLike | QTensor,
    *,
    to: SpecLike = None,
    out: Any = None,
    alpha: float = 1,
    beta: float = 0,
    bias: ArrayLike | QTensor = None,
    seed: int | None = None,
) -> Any:
    """Returns alpha * a @ b + beta * out + bias, cast to `to`: that of `out`, else f32.

    The result is an array if `to` is a dtype, f64, f32, f16, bf16 or int32, and else a QTensor.
    """
    options = _c.MatmulOptions(
        alpha=pointer(c_float(_checks.real(alpha, "alpha"))),
        beta=_checks.real(beta, "beta"),
        seed=seed_pointer(seed),
    )
    if beta and out is None:
        raise ValueError("beta multiplies the old contents of out, but no out is given")
    home, operands = read_together({"a": a, "b": b})
    left, right = operands.values()
    result = make_result(home, to, product_shape(left.shape, right.shape), out)
    product = result.operand
    if len(right.shape) == 1:  # C takes every vector for a row.
        right, product = right.transposed(), product.transposed()
    also = [] if bias is None else [read(bias, "bias", home)]
    if also:
        options.bias = pointer(also[0].tensor())
    call(_c.matmul, left, right, product, options=options, also=also)
    return result.finish()


def product_shape(a: Shape, b: Shape) -> Shape:
    if not a or not (len(b) == 2 or (len(b) == 1 and len(a) <= 2)):
        raise ValueError(
            f"b must be a matrix, or a vector if a is a vector or a matrix, and a must have an "
            f"axis, but their shapes are {a} and {b}"
        )
    if a[-1] != b[0]:
        raise ValueError(f"the shapes {a} and {b} do not multiply: {a[-1]} is not {b[0]}")
    return a[:-1] + b[1:]


def make_result(home: Place, to: SpecLike, shape: Shape, out: Any) -> Result:
    if out is not None:
        return given_result(out, None if to is None else as_spec(to), shape)
    if isinstance(to, (Spec, str)):
        return new_result(home, as_spec(to), shape)
    return new_array(home, F32 if to is None else as_spec(to), shape)
