"""What reads a packed weight, as PyTorch ops. `data` and `form` are those of its Codes."""

from typing import Any

import torch
from torch import Tensor

from .. import _context
from .._arrays import as_operand
from .._graph import layer_graph
from .._launch import Launch, ir_type
from .._layout import Layout, array_blueprint
from .._place import Shape
from ._arguments import expert_runs
from ._codes import Codes, parse_form
from ._threads import place_of


def product_launch(x: Layout, weight: Layout, bias: Layout | None, transposes: bool) -> Launch:
    graph = layer_graph(x.spec, ir_type(weight), bias.spec if bias else None, transposes)
    shape = (*x.shape[:-1], weight.shape[0 if transposes else 1])
    result = array_blueprint(x.place, x.spec, shape, None)
    inputs = [x, weight, bias] if bias else [x, weight]
    return Launch(graph, inputs, [result.layout], allows_any_prepacked=True)


find_launch = _context.holds_kernels(product_launch)


def result_shape(x: Tensor, form: str, transposes: bool) -> Shape:
    return (*x.shape[:-1], parse_form(form).shape[-2 if transposes else -1])


@torch.library.custom_op("fpjit::packed_product", mutates_args=())
def packed_product(
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    form: str,
    experts: Tensor | None,
    transposes: bool,
) -> Tensor:
    """x times the weights or their transpose, plus the bias, in x's dtype.

    For a stack, x is a matrix, and `experts` picks the weights for each of its rows.
    """
    for other in (data, bias):
        if other is not None and other.device != x.device:
            raise ValueError(f"the input is on {x.device}, but the layer on {other.device}")
    codes, place = Codes(data, parse_form(form)), place_of(x)
    row = None if bias is None else as_operand(place, bias)
    shape = result_shape(x, form, transposes)
    y = x.new_empty(shape) if experts is None else x.new_zeros(shape)
    runs = [(0, ...)] if experts is None else expert_runs(experts, codes.form.shape[0])
    whole = None if experts is None or codes.form.is_cut else codes.values(torch.float32)
    for expert, rows in runs:
        source = as_operand(place, x[rows])
        weight = codes.operand(expert) if whole is None else as_operand(place, whole[expert])
        launch = find_launch(source.layout, weight.layout, row.layout if row else None, transposes)
        # A part of y may lack the alignment that a GPU's kernel is prepared for.
        out = y if experts is None else torch.empty_like(y[rows])
        launch.run((*source.arrays, *weight.arrays, *(row.arrays if row else ()), out), None)
        if out is not y:
            y[rows] = out
    return y


@packed_product.register_fake
def _(x: Tensor, data: Tensor, bias: Any, form: str, experts: Any, transposes: bool) -> Tensor:
    return x.new_empty(result_shape(x, form, transposes))


def keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, _, ctx.form, experts, ctx.transposes = inputs
    ctx.save_for_backward(data, experts)


def pass_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    data, experts = ctx.saved_tensors
    x = bias = None
    if ctx.needs_input_grad[0]:
        x = packed_product(gradient, data, None, ctx.form, experts, not ctx.transposes)
    if ctx.needs_input_grad[2]:
        bias = gradient.sum_to_size(gradient.shape[-1:])
    return x, None, bias, None, None, None


packed_product.register_autograd(pass_gradient, setup_context=keep_weights)


@torch.library.custom_op("fpjit::packed_values", mutates_args=())
def packed_values(data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    return Codes(data, parse_form(form)).values(dtype)


@packed_values.register_fake
def _(data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(parse_form(form).shape, dtype=dtype)


@torch.library.custom_op("fpjit::packed_rows", mutates_args=())
def packed_rows(indexes: Tensor, data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    codes = Codes(data, parse_form(form))
    return codes.rows(indexes, dtype).view(*indexes.shape, codes.form.shape[1])


@packed_rows.register_fake
def _(indexes: Tensor, data: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty((*indexes.shape, parse_form(form).shape[1]), dtype=dtype)
