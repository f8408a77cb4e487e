"""The product with prepacked weights, as a PyTorch op.

`planes` are their arrays, and `kinds` how each is laid out. `spec` is that of the N x K weights,
with a key for each plane.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _context
from .._arrays import as_operand
from .._graph import parse_graph
from .._launch import Launch, ir_type
from .._layout import Layout, Plane, array_blueprint, layout_of, roles_of
from .._place import Place, Shape
from .._spec import as_spec
from ._threads import place_of


@_context.holds_kernels
def weight_layout(
    place: Place, spec: str, shape: Shape, kinds: tuple[int, ...], sizes: tuple[int, ...]
) -> Layout:
    parsed = as_spec(spec)
    facts = zip(roles_of(parsed), kinds, sizes, strict=True)
    planes = tuple(Plane(role, kind, 0, 0, 0, size, 0) for role, kind, size in facts)
    return layout_of(place, parsed, shape, planes, False)


@_context.holds_kernels
def find_launch(x: Layout, weight: Layout, bias: Layout | None, transposes: bool) -> Launch:
    lines = [f"%x = input {x.spec}", f"%w = input {ir_type(weight)}"]
    lines += [f"%b = input {bias.spec}"] if bias else []
    operands = f"%x, %w{'.T' if transposes else ''}{', bias=%b' if bias else ''}"
    graph = parse_graph("\n".join([*lines, f"%y = gemm {operands} to {x.spec}", "output %y"]))
    shape = (*x.shape[:-1], weight.shape[0 if transposes else 1])
    result = array_blueprint(x.place, x.spec, shape, None)
    return Launch(graph, [x, weight, bias] if bias else [x, weight], [result.layout])


@torch.library.custom_op("fpjit::packed_product", mutates_args=())
def packed_product(
    x: Tensor,
    planes: list[Tensor],
    bias: Tensor | None,
    spec: str,
    shape: list[int],
    kinds: list[int],
    transposes: bool,
) -> Tensor:
    """x times the weights or their transpose, plus the bias, in x's dtype."""
    for other in (planes[0], bias):
        if other is not None and other.device != x.device:
            raise ValueError(f"the input is on {x.device}, but the layer on {other.device}")
    place = place_of(x)
    source = as_operand(place, x)
    row = None if bias is None else as_operand(place, bias)
    sizes = tuple([plane.numel() for plane in planes])
    weight = weight_layout(place, spec, tuple(shape), tuple(kinds), sizes)
    launch = find_launch(source.layout, weight, row.layout if row else None, transposes)
    y = x.new_empty(launch.layouts[-1].shape)
    launch.run((*source.arrays, *planes, *(row.arrays if row else ()), y), None)
    return y


@packed_product.register_fake
def _(
    x: Tensor,
    planes: list[Tensor],
    bias: Tensor | None,
    spec: str,
    shape: list[int],
    kinds: list[int],
    transposes: bool,
) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape[0 if transposes else 1]))


def keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, planes, _, *ctx.facts, ctx.transposes = inputs
    ctx.save_for_backward(*planes)


def pass_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    planes = list(ctx.saved_tensors)
    x = bias = None
    if ctx.needs_input_grad[0]:
        x = packed_product(gradient, planes, None, *ctx.facts, not ctx.transposes)
    if ctx.needs_input_grad[2]:
        bias = gradient.sum_to_size(gradient.shape[-1:])
    return x, [None] * len(planes), bias, None, None, None, None


packed_product.register_autograd(pass_gradient, setup_context=keep_weights)
