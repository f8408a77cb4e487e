"""Products of tensors in any two specs."""

import math
from ctypes import c_double, pointer
from typing import Any

from . import _c, _checks
from ._arrays import ArrayLike
from ._batches import Factor, Stack, locate_factors, product_shapes, stack
from ._launch import call, cast, seed_pointer
from ._operands import Result, given_result, new_array, new_result, read
from ._operators import operations
from ._place import Place, Shape
from ._qtensor import QTensor, SwappedQTensor
from ._spec import F32, Spec, SpecLike, as_spec


def matmul(
    a: ArrayLike | QTensor | SwappedQTensor,
    b: ArrayLike | QTensor | SwappedQTensor,
    *,
    to: SpecLike = None,
    out: Any = None,
    alpha: float = 1,
    beta: float = 0,
    bias: ArrayLike | QTensor = None,
    acc: SpecLike = None,
    promote: int | None = None,
    quantize_a: SpecLike = None,
    schedule: str | None = None,
    seed: int | None = None,
) -> Any:
    """Returns alpha * a @ b + beta * out + bias, cast to `to`: that of `out`, else f32.

    The result is an array if `to` is a dtype, f64, f32, f16, bf16 or int32, and else a QTensor.
    `acc` and `promote` say how products add up. `quantize_a` is a spec that a is cast to on its way
    into the product. `schedule` is one that fpjit.schedules lists.
    """
    options = _c.MatmulOptions(
        alpha_f64=pointer(c_double(_checks.real(alpha, "alpha"))),
        beta_f64=pointer(c_double(_checks.real(beta, "beta"))),
        seed=seed_pointer(seed),
        schedule=_checks.optional_text(schedule, "schedule"),
        quantize_a=None if quantize_a is None else as_spec(quantize_a)._handle.address,
        **accumulator_fields(acc, promote),
    )
    if beta and out is None:
        raise ValueError("beta multiplies the old contents of out, but no out is given")
    home, left, right = locate_factors(a, b)
    batch, shape = product_shapes(left.shape, right.shape)
    result = make_result(home, to, shape, out)
    product = result.operand
    if 0 in batch:  # To C, a batch of 0 is no batch. The result may still have a tensor scale.
        cast(new_array(product.layout.place, F32, shape).operand, product, None, seed)
        return result.finish()

    has_blocks = quantize_a is not None or product.layout.spec._has_blocks
    first, second, options.batch = stack_factors(left, right, batch, has_blocks)
    if options.batch:
        options.shares_a, options.shares_b = first.is_shared, second.is_shared
    if len(right.shape) == 1:
        product = product.transposed()
    also = [] if bias is None else [read(bias, "bias", home)]
    if also:
        options.bias = pointer(also[0].tensor())
    call(_c.matmul, first.operand, second.operand, product, options=options, also=also)
    return result.finish()


def accumulator_fields(acc: SpecLike, promote: int | None) -> dict[str, Any]:
    written = acc if acc is None or isinstance(acc, str) else str(as_spec(acc))
    return {
        "accumulator": _checks.optional_text(written, "acc"),
        "promote": 0 if promote is None else _checks.integer(promote, "promote", 1),
    }


def stack_factors(a: Factor, b: Factor, batch: Shape, has_blocks: bool) -> tuple[Stack, Stack, int]:
    """Also returns the count of the batch, which is 0 if one product does it all."""
    right = stack(b, batch)
    if len(b.shape) == 1:  # C takes every vector for a row.
        right = Stack(right.operand.transposed(), True)
    may_fold = right.is_shared and len(b.shape) > 1
    # Folding lets blocks cross matrices, which is worth a copy of a.
    left = stack(a, batch, keeps_order=may_fold and has_blocks)
    count = math.prod(batch)
    folds = may_fold and not left.is_shared and not left.operand.layout.is_transposed
    return left, right, 0 if folds or count == 1 else count


def make_result(home: Place, to: SpecLike, shape: Shape, out: Any) -> Result:
    if out is not None:
        return given_result(out, None if to is None else as_spec(to), shape)
    if isinstance(to, (Spec, str)):
        return new_result(home, as_spec(to), shape)
    return new_array(home, F32 if to is None else as_spec(to), shape)


operations["@"] = matmul
