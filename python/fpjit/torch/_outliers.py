"""Outlier clipping with a residual, as in MS-AMP (arXiv 2501.17116)."""

import math

import torch
from torch import Tensor

from .. import _checks
from ._arguments import check_floats


def check_clipping(quantile: float, over: str) -> None:
    if not 0.5 <= _checks.real(quantile, "the quantile") <= 1:
        raise ValueError(f"the quantile must be from 0.5 to 1, but it is {quantile}")
    if over not in ("tensor", "row", "col"):
        raise ValueError(f"outliers are clipped over 'tensor', 'row' or 'col', not {over!r}")


def bounds_shape(x: Tensor, over: str) -> tuple[int, ...]:
    if over == "tensor" or not x.ndim:
        return ()
    return (*x.shape[:-1], 1) if over == "row" else (x.shape[-1],)


# An op, so that the indexes are computed in f64 whatever a compiler makes of the sizes.
@torch.library.custom_op("fpjit::outlier_bounds", mutates_args=())
def outlier_bounds(x: Tensor, quantile: float, over: str) -> tuple[Tensor, Tensor]:
    shape = bounds_shape(x, over)
    if not x.numel():
        return x.new_zeros(shape), x.new_zeros(shape)
    lines = x.reshape(-1, x.shape[-1]) if shape else x.reshape(1, -1)
    lines = lines.T if over == "col" else lines
    count = lines.shape[1]
    indexes = math.floor((1 - quantile) * count), min(math.floor(quantile * count), count - 1)
    low, high = (lines.kthvalue(index + 1).values.view(shape) for index in indexes)
    return low, high


@outlier_bounds.register_fake
def _(x: Tensor, quantile: float, over: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(bounds_shape(x, over)), x.new_empty(bounds_shape(x, over))


def clip_outliers(x: Tensor, quantile: float, *, over: str = "tensor") -> tuple[Tensor, Tensor]:
    """Returns x clamped to its quantiles 1 - `quantile` and `quantile`, and what that took off.

    `over` is "tensor", "row" or "col". The bounds have no gradient.
    """
    check_floats(x, "x")
    check_clipping(quantile, over)
    low, high = outlier_bounds(x.detach(), float(quantile), over)
    # Unlike in clamp, a bound that is NaN spoils nothing.
    clipped = torch.where(x > high, high, torch.where(x < low, low, x))
    # An infinity that stays leaves 0.
    return clipped, torch.where(x == clipped, 0, x - clipped)
