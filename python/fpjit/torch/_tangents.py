"""Forward-mode derivatives, which a custom op would silently drop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

forward_ad: Any = torch.autograd.forward_ad


def with_tangent(y: Tensor, x: Tensor | None, derivative: Callable[[Tensor], Tensor]) -> Tensor:
    """Adds to y's tangent what `derivative` makes of x's, if x has one."""
    if x is None or forward_ad._current_level < 0:
        return y
    tangent = forward_ad.unpack_dual(x).tangent
    if tangent is None:
        return y
    primal, earlier = forward_ad.unpack_dual(y)
    found = derivative(tangent)
    dual: Tensor = forward_ad.make_dual(primal, found if earlier is None else earlier + found)
    return dual
