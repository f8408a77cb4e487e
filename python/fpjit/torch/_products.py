"""The products that a stand-in knows. They round their other operand, and read packed codes."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._classify import LINEAR
from . import _use
from ._arguments import refuse_export
from ._packed_ops import packed_rows
from ._stand_in import StandIn, compute, facts_of, handles, name_of, plain
from ._use import Use, flipped, holds_matrices, is_packed


def is_matrix(x: Any) -> bool:
    return isinstance(x, StandIn) and holds_matrices(x.use) and x.ndim in (2, 3)


def times_transpose(x: Tensor, use: Use, bias: Any = None) -> Tensor:
    x, bias, shape = plain(x), plain(bias), facts_of(use).shape
    if len(shape) == 2:
        if bias is None or bias.shape == shape[:1]:
            return _use.linear(x, use, bias)
        return _use.with_bias(_use.linear(x, use, None), bias)
    x = torch.broadcast_tensors(x, x.new_empty(shape[0], 1, 1))[0]  # type: ignore[no-untyped-call]
    experts = torch.arange(use.source.shape[0], device=x.device)
    experts = experts if use.experts is None else experts[use.experts]
    y = _use.stacked(x, use, experts[:, None].expand(x.shape[:-1]), lambda x, w: x @ w.mT)
    return _use.with_bias(y, bias)


@handles("linear")
def linear(func: Any, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return times_transpose(input, weight.use, bias) if is_matrix(weight) else None


@handles("matmul", "__matmul__", "__rmatmul__", "mm", "bmm")
def matmul(func: Any, input: Any, other: Any = None, **options: Any) -> Tensor | None:
    a, b = (other, input) if name_of(func) == "__rmatmul__" else (input, other)
    if options:
        return None
    if is_matrix(b) and (a.ndim > 1 or b.ndim == 2):
        return times_transpose(a, flipped(b.use))
    if is_matrix(a) and b.ndim > 1:
        return times_transpose(b.mT, a.use).mT.contiguous()
    return times_transpose(b, a.use) if is_matrix(a) and a.ndim == 2 else None


@handles("addmm")
def addmm(func: Any, input: Any, a: Any = None, b: Any = None, **options: Any) -> Tensor | None:
    return times_transpose(a, flipped(b.use), input) if is_matrix(b) and not options else None


@handles("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_mm(func: Any, x: Any, weight: Any, offs: Any = None, **options: Any) -> Tensor | None:
    is_plain = all(option is None for option in options.values())
    if not (is_matrix(weight) and weight.use.experts is None and is_plain):
        return None
    if (x.ndim, weight.ndim) != (2, 3):
        return None
    experts = torch.bucketize(torch.arange(len(x), device=x.device), offs, right=True)
    return _use.stacked(plain(x), flipped(weight.use), experts, lambda x, w: func(x, w.mT, offs))


@handles(*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
def convolution(
    func: Any, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    if not isinstance(weight, StandIn) or weight.use.roles.recipe is not None:
        return None
    return _use.convolution(
        plain(input), weight.use, plain(bias), lambda *operands: func(*operands, *args, **kwargs)
    )


@handles("embedding")
def embedding(func: Any, input: Any, weight: Any, *args: Any, **options: Any) -> Tensor | None:
    if func is not functional.embedding or args or options.get("max_norm") is not None:
        return None
    use = weight.use
    if not is_packed(use) or use.source.ndim != 2 or use.layer != LINEAR or use.is_flipped:
        return None
    refuse_export("prepacked weights")
    rows: Tensor = packed_rows(input, use.source._data, use.source._form, weight.dtype)
    return rows


def project(x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    if is_matrix(weight):
        return times_transpose(x, weight.use, bias)
    return functional.linear(x, plain(weight), plain(bias))


def project_each(*operands: Any) -> list[Tensor]:
    """Takes queries, keys and values, then their weights, then their biases."""
    return [project(*operands[start::3]) for start in range(3)]


def project_together(q: Tensor, k: Tensor, v: Tensor, weight: Any, bias: Any) -> list[Tensor]:
    if q is k and k is v:
        return [part.contiguous() for part in project(q, weight, bias).chunk(3, -1)]
    weights = (
        compute(torch.chunk, "chunk", (weight, 3), {}) if is_matrix(weight) else weight.chunk(3)
    )
    return project_each(q, k, v, *weights, *([None] * 3 if bias is None else plain(bias).chunk(3)))


# PyTorch's own code, with our projections. As it is, it would hand the whole call back to us.
attention_body = FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional)
    | {"has_torch_function": lambda _: False, "linear": project}
    | {"_in_projection": project_each, "_in_projection_packed": project_together},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


@handles("multi_head_attention_forward")
def attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    return attention_body(*args, **kwargs)
