"""Casts to a spec, from one, and there and back."""

from ctypes import POINTER, c_int64, pointer
from typing import Any, Literal, overload

import numpy as np

from . import _c
from ._arrays import ArrayLike, as_operand
from ._feedback import Feedback
from ._grids import read_grid, read_importance, spec_for_grids
from ._launch import (
    call_with_options,
    cast,
    conversion_to_array,
    conversion_to_packed,
    logical_spec,
)
from ._layout import Operand, fold, packed_blueprint
from ._operands import Result, given_result, new_array, new_qtensor, read
from ._place import check_together
from ._qtensor import QTensor, wrap
from ._spec import F32, Spec, SpecLike, as_spec


@overload
def quantize(
    x: ArrayLike | QTensor,
    spec: SpecLike,
    *,
    scales: ArrayLike = None,
    zeros: ArrayLike = None,
    tensor_scale: ArrayLike = None,
    importance: ArrayLike = None,
    feedback: Feedback | None = None,
    seed: int | None = None,
    out: QTensor | None = None,
    with_transpose: Literal[False] = False,
    with_amax: Literal[False] = False,
) -> QTensor: ...


@overload
def quantize(
    x: ArrayLike | QTensor,
    spec: SpecLike,
    *,
    scales: ArrayLike = None,
    zeros: ArrayLike = None,
    tensor_scale: ArrayLike = None,
    importance: ArrayLike = None,
    feedback: Feedback | None = None,
    seed: int | None = None,
    out: Any = None,
    with_transpose: bool | SpecLike = False,
    with_amax: bool = False,
) -> Any: ...


def quantize(
    x: ArrayLike | QTensor,
    spec: SpecLike,
    *,
    scales: ArrayLike = None,
    zeros: ArrayLike = None,
    tensor_scale: ArrayLike = None,
    importance: ArrayLike = None,
    feedback: Feedback | None = None,
    seed: int | None = None,
    out: Any = None,
    with_transpose: bool | SpecLike = False,
    with_amax: bool = False,
) -> Any:
    """Casts x to a spec, and returns a QTensor, or `out`.

    Scales, zero points and a tensor scale that are given replace those of the spec's rule.
    `importance` weighs each squared error in the search of rule=mse, and broadcasts against x. With
    `feedback`, x is a layer's weights, and later columns make up for the errors of earlier ones.

    with_transpose and with_amax make the result a tuple, and add to it in that order: the cast of
    x's transpose (to the same spec, or to the one given), and x's largest magnitude.
    """
    source, spec = read(x, "x"), as_spec(spec)
    has_grids = scales is not None or zeros is not None or tensor_scale is not None
    is_plain = not has_grids and importance is None and feedback is None
    if is_plain and out is None and with_transpose is False and not with_amax:
        conversion = conversion_to_packed(source.layout, spec)
        return wrap(Operand(conversion.layout, conversion.run(source, seed)))

    spec = spec_for_grids(spec, scales, zeros)
    grids = read_grids(source, spec, scales, zeros, tensor_scale)
    results = {"q": quantized_result(source, spec, tuple(grids), out)}
    if with_transpose is not False:
        results["transpose"] = transposed_result(source, spec, with_transpose, tuple(grids))
    if with_amax:
        is_wide = source.layout.spec._info.bits == 64 or source.layout.spec is as_spec("int32")
        results["amax"] = new_array(source.layout.place, as_spec("f64") if is_wide else F32, ())
    more = {name: result.operand for name, result in results.items() if name != "q"}
    if importance is not None:
        grids["importance"] = read_importance(importance, source)
    if feedback is not None:
        feed_back(source, results["q"].operand, feedback, seed, grids | more)
    elif grids or more:
        call_with_options(_c.quantize, source, results["q"].operand, seed=seed, **grids, **more)
    else:
        cast(source, results["q"].operand, None, seed)
    values = tuple(result.finish() for result in results.values())
    return values if more else values[0]


def feed_back(
    x: Operand, q: Operand, feedback: Feedback, seed: int | None, options: dict[str, Operand]
) -> None:
    if not isinstance(feedback, Feedback):
        raise TypeError(f"feedback must be an fpjit.Feedback, not {type(feedback).__name__}")
    spec, home = logical_spec(q.layout), x.layout.place
    count, _, width = feedback._moments.shape
    if x.shape[-1:] != (width,) or (count > 1 and x.shape[:-2] != (count,)):
        wanted = f"({count}, N, {width})" if count > 1 else f"(N, {width})"
        raise ValueError(f"the feedback is for weights of the shape {wanted}, not {x.shape}")
    order, factor, costs = feedback._factors(spec._info.rotate_columns)
    if spec._compares_errors and options.keys().isdisjoint(("importance", "scales")):
        costs = costs[:, None] if count > 1 else costs[0]
        options["importance"] = read_importance(costs, x)
    is_here = not home.is_gpu or not isinstance(factor, np.ndarray)
    shares = read(factor, "feedback") if is_here else as_operand(home, home.upload(factor))
    check_together([home, shares.layout.place])
    given = _c.Feedback(order=order.ctypes.data_as(POINTER(c_int64)), batch=count)
    given.factor = pointer(shares.tensor())
    call_with_options(_c.quantize_with_feedback, x, q, given, seed=seed, **options)


def read_grids(
    source: Operand, spec: Spec, scales: ArrayLike, zeros: ArrayLike, tensor_scale: ArrayLike
) -> dict[str, Operand]:
    given = {"scales": scales, "zeros": zeros, "tensor_scale": tensor_scale}
    return {
        role: read_grid(values, role, spec, source.shape, source.layout.place)
        for role, values in given.items()
        if values is not None
    }


def quantized_result(source: Operand, spec: Spec, roles: tuple[str, ...], out: Any) -> Result:
    blueprint = packed_blueprint(source.layout.place, spec, source.shape, roles)
    if out is None:
        return new_qtensor(blueprint)
    result = given_result(out, spec, source.shape)
    found, wanted = result.operand.layout.roles, blueprint.layout.roles
    if found != wanted:
        raise ValueError(f"out holds {', '.join(found)}, but the result {', '.join(wanted)}")
    return result


def transposed_result(
    source: Operand, spec: Spec, choice: bool | SpecLike, roles: tuple[str, ...] = ()
) -> Result:
    spec, shape = spec if choice is True else as_spec(choice), fold(source.shape)[::-1]
    roles = roles if spec.block else ()
    return new_qtensor(packed_blueprint(source.layout.place, spec, shape, roles))


def dequantize(
    q: QTensor | ArrayLike, *, dtype: SpecLike = None, seed: int | None = None, out: Any = None
) -> Any:
    """Decodes q into an array. The dtype is that of `out`, else f32."""
    source = read(q, "q")
    if out is None:
        layout, spec = source.layout, F32 if dtype is None else as_spec(dtype)
        return layout.place.export(conversion_to_array(layout, None, spec).run(source, seed)[0])
    result = given_result(out, None if dtype is None else as_spec(dtype), source.shape)
    cast(source, result.operand, None, seed)
    return result.finish()


def simulate(
    x: ArrayLike | QTensor,
    spec: SpecLike,
    *,
    scales: ArrayLike = None,
    zeros: ArrayLike = None,
    tensor_scale: ArrayLike = None,
    importance: ArrayLike = None,
    seed: int | None = None,
    out: Any = None,
) -> Any:
    """Casts x to a spec and back in one pass. The result has the dtype of `out`, else of x."""
    source, spec = read(x, "x"), as_spec(spec)
    place, own = source.layout.place, F32 if isinstance(x, QTensor) else source.layout.spec
    if scales is zeros is tensor_scale is importance is out is None:
        return place.export(conversion_to_array(source.layout, spec, own).run(source, seed)[0])

    spec = spec_for_grids(spec, scales, zeros)
    grids = read_grids(source, spec, scales, zeros, tensor_scale)
    if importance is not None:
        grids["importance"] = read_importance(importance, source)
    shape = source.shape
    result = new_array(place, own, shape) if out is None else given_result(out, None, shape)
    if grids:
        call_with_options(_c.simulate, source, spec._handle, result.operand, seed=seed, **grids)
    else:
        cast(source, result.operand, spec, seed)
    return result.finish()
