"""Casts to a spec, from one, and there and back."""

from typing import Any, Literal, overload

from . import _c
from ._arrays import ArrayLike
from ._grids import read_grid, spec_for_grids
from ._launch import call_with_options, cast, conversion_to_array, conversion_to_packed
from ._layout import Operand, fold, packed_blueprint
from ._operands import Result, given_result, new_array, new_qtensor, read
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
    seed: int | None = None,
    out: Any = None,
    with_transpose: bool | SpecLike = False,
    with_amax: bool = False,
) -> Any:
    """Casts x to a spec, and returns a QTensor, or `out`.

    Scales, zero points and a tensor scale that are given replace those of the spec's rule.
    with_transpose and with_amax make the result a tuple, and add to it in that order: the cast of
    x's transpose (to the same spec, or to the one given), and x's largest magnitude.
    """
    source, spec = read(x, "x"), as_spec(spec)
    has_grids = scales is not None or zeros is not None or tensor_scale is not None
    if not has_grids and out is None and with_transpose is False and not with_amax:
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
    if grids or more:
        call_with_options(_c.quantize, source, results["q"].operand, seed=seed, **grids, **more)
    else:
        cast(source, results["q"].operand, None, seed)
    values = tuple(result.finish() for result in results.values())
    return values if more else values[0]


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
    seed: int | None = None,
    out: Any = None,
) -> Any:
    """Casts x to a spec and back in one pass. The result has the dtype of `out`, else of x."""
    source, spec = read(x, "x"), as_spec(spec)
    place, own = source.layout.place, F32 if isinstance(x, QTensor) else source.layout.spec
    if scales is None and zeros is None and tensor_scale is None and out is None:
        return place.export(conversion_to_array(source.layout, spec, own).run(source, seed)[0])

    spec = spec_for_grids(spec, scales, zeros)
    grids = read_grids(source, spec, scales, zeros, tensor_scale)
    shape = source.shape
    result = new_array(place, own, shape) if out is None else given_result(out, None, shape)
    if grids:
        call_with_options(_c.simulate, source, spec._handle, result.operand, seed=seed, **grids)
    else:
        cast(source, result.operand, spec, seed)
    return result.finish()
