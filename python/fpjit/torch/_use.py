"""One use of a weight in a forward pass: how it is rounded, and the products that it enters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._classify import TRANSPOSED, is_convolution
from ._arguments import check_floats, expert_runs, refuse_export
from ._direct import direct_product
from ._orientation import as_stored, by_outputs
from ._packed_ops import packed_product
from ._packed_weight import PackedWeight, decoded
from ._quantizer import rounds_rows_alone
from ._tangents import with_tangent


class Roles(NamedTuple):
    """The first three are FakeQuantizes, and the last is a RoundedProducts. Any may be None."""

    weights: Any = None
    activations: Any = None
    gradients: Any = None
    recipe: Any = None


class Use(NamedTuple):
    source: Any  # The parameter, or what was computed from its values.
    layer: int
    roles: Roles
    experts: Any = None  # An index into a stack of matrices.
    is_flipped: bool = False  # Whether the last two axes are swapped, after that.
    is_lost_view: bool = False  # Whether the source is a view of a copy, which no write outlives.


def is_packed(use: Use) -> bool:
    return isinstance(use.source, PackedWeight)


def holds_matrices(use: Use) -> bool:
    return use.source.ndim in (2, 3) and not is_convolution(use.layer)


def minds_products(use: Use) -> bool:
    roles = use.roles
    return roles.activations is not None or roles.gradients is not None or roles.recipe is not None


def flipped(use: Use) -> Use:
    return Use(use.source, use.layer, use.roles, use.experts, not use.is_flipped, use.is_lost_view)


def viewed(use: Use, whole: Tensor) -> Tensor:
    part = whole if use.experts is None else whole[use.experts]
    return part.transpose(-2, -1) if use.is_flipped else part


def rounded(weight: Tensor, layer: int, quantizer: Any) -> Tensor:
    return as_stored(quantizer(by_outputs(weight, layer)), layer, weight.shape)


def values(use: Use, keeps_strides: bool = True) -> Tensor:
    """What the use sees. Unless it is only for a product, it must lie as the parameter would."""
    source, quantizer = use.source, use.roles.weights
    if is_packed(use):
        source = decoded(source)
    elif quantizer is None:
        return viewed(use, source)
    elif use.experts is not None and rounds_rows_alone(quantizer):
        source = rounded(source[use.experts], use.layer, quantizer)
        use = Use(source, use.layer, use.roles, None, use.is_flipped)
    else:
        source = rounded(source, use.layer, quantizer)
    return viewed(use, source.contiguous() if keeps_strides else source)


def packed_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, experts: Tensor | None, is_flipped: bool
) -> Tensor:
    """x times the weight's transpose, or if it is flipped, times the weight itself."""
    data, form = weight._data, weight._form
    transposes = is_flipped == (
        weight._layer == TRANSPOSED
    )  # The codes have a row for each output.
    may_be_direct = transposes and experts is None and not is_compiling()
    if may_be_direct and (found := direct_product(x, data, bias, form)) is not None:
        return found
    refuse_export("prepacked weights")
    check_floats(x, "the input")
    width = weight.shape[-2 if is_flipped else -1]
    if not x.ndim or x.shape[-1] != width:
        raise ValueError(f"the input needs rows of {width}, but its shape is {tuple(x.shape)}")
    facts = form, experts, transposes
    y = packed_product(x, data, bias, *facts)
    y = with_tangent(y, x, lambda tangent: packed_product(tangent, data, None, *facts))
    return with_tangent(y, bias, lambda tangent: tangent.to(y.dtype).expand_as(y).clone())


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


def linear(x: Tensor, use: Use, bias: Tensor | None) -> Tensor:
    """x times the transpose of a matrix, plus the bias."""
    roles = use.roles
    if use.experts is not None and is_packed(use):
        experts = torch.arange(use.source.shape[0], device=x.device)[use.experts]
        return with_bias(stacked(x, use, experts.expand(x.shape[:-1]), None), bias)
    if roles.recipe is not None:
        return with_bias(roles.recipe(x, viewed(use, use.source)), bias)
    x = x if roles.activations is None else roles.activations(x)
    if is_packed(use):
        return packed_linear(x, use.source, bias, None, use.is_flipped)
    weight = values(use, keeps_strides=False)
    if roles.gradients is None:
        return nn.functional.linear(x, weight, bias)
    # Added last, so that the bias gets the unrounded gradient.
    return with_bias(roles.gradients._round_gradient(nn.functional.linear(x, weight)), bias)


def stacked(x: Tensor, use: Use, experts: Tensor, product: Callable[..., Tensor] | None) -> Tensor:
    """Each row of x times the transpose of the matrix that `experts` picks from the source.

    `product` does the same with plain tensors, given x and the use's values.
    """
    roles, stack = use.roles, use.source
    if roles.recipe is not None:
        stack, rows = stack.mT if use.is_flipped else stack, x.reshape(-1, x.shape[-1])
        y = rows.new_zeros(len(rows), stack.shape[1])
        for expert, run in expert_runs(experts.flatten(), len(stack)):
            y[run] = roles.recipe(rows[run], stack[expert])
        return y.view(*x.shape[:-1], y.shape[1])
    x = x if roles.activations is None else roles.activations(x)
    if product is None or is_packed(use):
        y = packed_linear(
            x.reshape(-1, x.shape[-1]), stack, None, experts.flatten(), use.is_flipped
        )
        return y.view(*x.shape[:-1], y.shape[1])
    y = product(x, values(use))
    return y if roles.gradients is None else roles.gradients._round_gradient(y)


def convolution(x: Tensor, use: Use, bias: Tensor | None, product: Callable[..., Tensor]) -> Tensor:
    """The blocks of activations and gradients run along the channels."""
    roles, weight = use.roles, values(use)
    channels = 1 - weight.ndim
    if roles.activations is not None:
        x = roles.activations(x.movedim(channels, -1)).movedim(-1, channels).contiguous()
    if roles.gradients is None:
        return product(x, weight, bias)
    y = roles.gradients._round_gradient(product(x, weight, None).movedim(channels, -1))
    return with_bias(y, bias).movedim(-1, channels).contiguous()
