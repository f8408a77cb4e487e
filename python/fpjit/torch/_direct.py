"""A packed product that passes PyTorch's dispatcher by, which costs more than a small product."""

from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, strided
from torch.nn import Parameter

from .. import _context
from .._launch import Launch
from .._layout import Layout, array_blueprint
from .._place import Shape
from .._spec import as_spec
from ._arguments import FLOATS
from ._codes import parse_form
from ._packed_ops import keep_weights, pass_gradient, product_launch
from ._tangents import forward_ad
from ._threads import cpu_place

internals: Any = torch._C
count_modes, is_tracing = internals._len_torch_dispatch_stack, internals._is_tracing
is_transforming = internals._are_functorch_transforms_active


@_context.holds_kernels
def find_launch(
    text: str, threads: int, shape: Shape, dtype: torch.dtype, *bias: Any
) -> tuple[Launch, Shape] | None:
    """It takes the addresses of x, the codes, the result and the bias. None is for bad operands."""
    form, place = parse_form(text), cpu_place(threads)
    if dtype not in FLOATS or shape[-1:] != form.shape[1:]:
        return None
    if bias and (bias[0] != form.shape[:1] or bias[1] not in FLOATS):
        return None

    def dense(shape: Shape, dtype: torch.dtype) -> Layout:
        return array_blueprint(place, as_spec(dtype), tuple(shape), None).layout

    row = dense(*bias) if bias else None
    launch = product_launch(dense(shape, dtype), form.layout(place, 0), row, True)
    codes = [(1, start) for _, start, _ in form.parts[0]]
    launch.take_addresses([(0, 0), *codes, *([(3, 0)] if bias else []), (2, 0)])
    return launch, launch.layouts[-1].shape


class Recorded(torch.autograd.Function):
    """Tells autograd of a product that is done. In a list, the result counts as no input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, bias: Any, form: str, y: list[Tensor]) -> Tensor:
        keep_weights(ctx, (x, data, bias, form, None, True), y[0])
        return y[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return pass_gradient(ctx, gradient)[:5]


def is_plain(x: Tensor) -> bool:
    kind = type(x)
    return (
        (kind is Tensor or kind is Parameter)
        and x.is_cpu
        and x.layout is strided
        and x.is_contiguous()
        and not (x.is_nested or x.is_neg())
        and x.untyped_storage().nbytes() >= x.nbytes + x.storage_offset() * x.itemsize
    )


def direct_product(x: Tensor, data: Tensor, bias: Tensor | None, form: str) -> Tensor | None:
    """What packed_product gives for a matrix of weights, or None where that op is needed."""
    # Tracers, modes and transforms must see each op.
    if count_modes() or is_tracing() or is_transforming() or forward_ad._current_level >= 0:
        return None
    if not (data.is_cpu and is_plain(x)):
        return None
    if bias is None:
        found, row = find_launch(form, get_num_threads(), x.shape, x.dtype), 0
    elif is_plain(bias):
        found = find_launch(form, get_num_threads(), x.shape, x.dtype, bias.shape, bias.dtype)
        row = bias.data_ptr()
    else:
        return None
    if found is None:
        return None
    launch, shape = found
    y = x.new_empty(*shape)
    launch.run((x.data_ptr(), data.data_ptr(), y.data_ptr(), row), None)
    if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y = Recorded.apply(x, data, bias, form, [y])
    return y
