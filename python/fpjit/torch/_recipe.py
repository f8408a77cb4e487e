"""Training recipes: each of a linear layer's three products rounds its own two operands."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _checks
from .._matmul import matmul
from .._training import ScalingState
from ._arguments import check_floats
from ._history import PEEK, RECORD, REPEATABLE
from ._quantizer import FakeQuantize, Rounding, as_quantizer
from ._rounded_product import Side, rounded_product

PRODUCTS = ("y", "dx", "dw")
Pair = tuple[Rounding, Rounding]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """For each product, how its operands are rounded, with blocks along the axis that it sums.

    With g the gradient of y, the pairs are (x, W) for y, (g, W) for dx and (g, x) for dw. Each item
    is a spec, a ScalingState or None. `hadamard` is the length of a transform with signs from
    `seed`, which both operands of dw get first. `acc` and `promote` ask for fpjit.matmul's.
    """

    y: Pair = (None, None)
    dx: Pair = (None, None)
    dw: Pair = (None, None)
    hadamard: int = 1
    seed: int = 0
    acc: str | None = None
    promote: int | None = None

    def __post_init__(self) -> None:
        for name in PRODUCTS:
            pair = getattr(self, name)
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise TypeError(f"{name} must be a pair, with a spec or None for each operand")
            if any(isinstance(item, FakeQuantize) for item in pair):
                raise TypeError(f"{name} takes specs and ScalingStates, not a FakeQuantize")
        length = _checks.integer(self.hadamard, "hadamard", 1)
        if length & (length - 1) or length > 1024:
            raise ValueError(f"hadamard must be a power of two up to 1024, not {length}")
        _checks.seed(self.seed)
        if self.acc is not None or self.promote is not None:
            matmul(*np.zeros((2, 1, 1), np.float32), acc=self.acc, promote=self.promote)


def preset(name: str) -> Recipe:
    """Transformer Engine's DelayedScaling, MXFP8BlockScaling and NVFP4BlockScaling."""
    if name == "fp8":
        x, g = (ScalingState(spec, window=1024, in_time=False) for spec in ("e4m3", "e5m2"))
        return Recipe(y=(x, x), dx=(g, x), dw=(g, x))
    if name == "mxfp8":
        pair = "mxfp8:rule=fit", "mxfp8:rule=fit"
        return Recipe(y=pair, dx=pair, dw=pair)
    if name == "nvfp4":
        square, drawn = "nvfp4:block=16x16", "nvfp4:round=stochastic"
        return Recipe(y=("nvfp4", square), dx=(drawn, square), dw=(drawn, "nvfp4"), hadamard=16)
    raise ValueError(f"recipe must be 'fp8', 'mxfp8', 'nvfp4' or a Recipe, not {name!r}")


def as_recipe(given: Recipe | str) -> Recipe:
    return given if isinstance(given, Recipe) else preset(given)


def own_quantizer(rounding: Rounding, name: str) -> FakeQuantize | None:
    pattern = as_quantizer(rounding)
    return None if pattern is None else pattern._copy_for(name)


class Products(torch.autograd.Function):
    """`settings` has what is no tensor. The tensors after the weight are each side's two."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, settings: tuple[Any, ...], *state: Any) -> Tensor:
        return multiply(x, weight, 0, settings, state)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, ctx.settings, *state = inputs
        ctx.save_for_backward(x, weight, *state)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *state = ctx.saved_tensors
        dx = dw = None
        if ctx.needs_input_grad[0]:
            dx = multiply(g, weight.T, 1, ctx.settings, state).to(x.dtype)
        if ctx.needs_input_grad[1]:
            dw = multiply(g.T, x.T, 2, ctx.settings, state).to(weight.dtype)
        return dx, dw, None, *[None] * len(state)


def multiply(a: Tensor, b: Tensor, product: int, settings: tuple[Any, ...], state: Any) -> Tensor:
    specs, is_training, hadamard, seed, acc, promote = settings
    mode = PEEK if not is_training else RECORD if product else REPEATABLE
    sides = [
        item
        for side in (2 * product, 2 * product + 1)
        for item in Side(specs[side], state[2 * side], state[2 * side + 1])
    ]
    length = hadamard if PRODUCTS[product] == "dw" else 1
    found: Tensor = rounded_product(a, b, *sides, mode, length, seed, acc, promote)
    return found


class RoundedProducts(nn.Module):
    """A layer's `recipe`. Its `y`, `dx` and `dw` are each two FakeQuantizes, or Nones."""

    def __init__(self, recipe: Recipe, name: str = "") -> None:
        super().__init__()
        for product in PRODUCTS:
            pair = enumerate(getattr(recipe, product))
            own: Any = [own_quantizer(item, f"{name}.{product}.{side}") for side, item in pair]
            self.add_module(product, nn.ModuleList(own))
        self._settings = recipe.hadamard, str(recipe.seed), recipe.acc, recipe.promote

    def extra_repr(self) -> str:
        return "hadamard={}, seed={}, acc={!r}, promote={}".format(*self._settings)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        check_floats(x, "the input")
        specs, state = [], []
        for side in (side for product in PRODUCTS for side in getattr(self, product)):
            specs.append(None if side is None else side._spec)
            # The backward pass's seeds are taken here too, where checkpointing can repeat them.
            state.append(None if side is None else side._take_seed())
            state.append(side._handle if side is not None and side._is_delayed else None)
        settings = (tuple(specs), self.training, *self._settings)
        rows = x.reshape(-1, weight.shape[1]) if x.shape[-1:] == weight.shape[1:] else None
        if rows is None:
            raise ValueError(f"the input needs rows of {weight.shape[1]}, not {tuple(x.shape)}")
        y: Tensor = Products.apply(rows, weight, settings, *state)
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        return y.to(dtype).view(*x.shape[:-1], weight.shape[0])
