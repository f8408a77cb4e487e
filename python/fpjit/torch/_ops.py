"""Fake quantization as PyTorch ops, each with its shapes and its gradient.

`estimator` is what estimator_settings gives, and `handle` and `mode` are a History's.
"""

from typing import Any

import torch
from torch import Tensor

from .._casts import dequantize, simulate
from .._spec import as_spec
from ._arguments import seed_value
from ._estimator import check_estimator, rounding_slope
from ._history import find_history
from ._tangents import with_tangent
from ._threads import hosted


@torch.library.custom_op("fpjit::round_trip", mutates_args=())
def round_trip(x: Tensor, spec: str, seed: Tensor | None, estimator: list[float]) -> Tensor:
    if estimator:
        check_estimator(as_spec(spec), *estimator)
    rounded: Tensor = simulate(hosted(x), spec, seed=seed_value(seed))
    return rounded


@round_trip.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("fpjit::scaled_round_trip", mutates_args=())
def scaled_round_trip(
    x: Tensor, spec: str, seed: Tensor, estimator: list[float], handle: Tensor, mode: int
) -> tuple[Tensor, Tensor]:
    """Also returns the scale. Each call has a new seed, so no compiler merges two of them."""
    q = find_history(handle).quantize(x, seed_value(seed) or 0, mode)
    return dequantize(q, dtype=x.dtype), q.scales.clone()


@scaled_round_trip.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((1, 1), dtype=torch.float32)


def keep_for_estimator(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, ctx.spec, seed, ctx.estimator, *delayed = inputs
    scale = output[1] if delayed else None
    if scale is not None:
        ctx.mark_non_differentiable(scale)
    if ctx.estimator:
        ctx.save_for_backward(x, seed, scale)
    ctx.others = len(inputs) - 1


def with_estimated_tangent(
    y: Tensor, x: Tensor, spec: str, seed: Tensor | None, estimator: list[float], scale: Any = None
) -> Tensor:
    if not estimator:
        return with_tangent(y, x, torch.clone)
    return with_tangent(
        y, x, lambda t: t * rounding_slope(x.detach(), spec, seed, scale, *estimator)
    )


def estimate_gradient(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    if ctx.estimator:
        x, seed, scale = ctx.saved_tensors
        gradient = gradient * rounding_slope(x.detach(), ctx.spec, seed, scale, *ctx.estimator)
    return gradient, *[None] * ctx.others


round_trip.register_autograd(estimate_gradient, setup_context=keep_for_estimator)
scaled_round_trip.register_autograd(estimate_gradient, setup_context=keep_for_estimator)


@torch.library.custom_op("fpjit::round_gradient", mutates_args=())
def round_gradient(
    y: Tensor, spec: str, seed: Tensor | None, handle: Tensor | None, mode: int
) -> Tensor:
    """Passes y on, and rounds the gradient that comes back."""
    return y.clone()


@round_gradient.register_fake
def _(y: Tensor, *_: Any) -> Tensor:
    return y.clone()


def keep_for_rounding(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.spec, ctx.seed, ctx.handle, ctx.mode = inputs


def rounded_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.handle is None:
        gradient = round_trip(gradient, ctx.spec, ctx.seed, [])
    else:
        gradient, _ = scaled_round_trip(gradient, ctx.spec, ctx.seed, [], ctx.handle, ctx.mode)
    return gradient, None, None, None, None


round_gradient.register_autograd(rounded_gradient, setup_context=keep_for_rounding)
