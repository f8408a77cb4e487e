"""Codes on their way between a checkpoint's tensors and a model's parameters.

transformers renames, stacks, joins and splits tensors as it loads and saves them. This subclass
does that to the codes. Any other op gets their values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._casts import dequantize
from .._classify import TRANSPOSED
from .._layout import fold
from .._pieces import concatenate
from .._qtensor import QTensor
from .._spec import as_spec
from ._codes import planes_of, reshaped
from ._packed_state import codes_by_outputs

aten = torch.ops.aten


class InTransit(Tensor):
    codes: QTensor
    _is_param = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, codes: QTensor, dtype: torch.dtype) -> "InTransit":
        made = Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=dtype, device=torch.device(codes.device)
        )
        made.codes = codes
        return made

    def __init__(self, *_: Any) -> None:
        """Tensor's own would refuse the arguments."""

    def values(self) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        return torch.as_tensor(dequantize(self.codes, dtype=wide)).to(self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0][0] if isinstance(args[0], list) else args[0]
        if func in MOVES and isinstance(first, cls):
            given = tree_map_only(cls, lambda x: x.codes, args)
            try:
                found = MOVES[func](*given, **kwargs)
            except (ValueError, TypeError):
                pass  # The blocks do not allow it. The caller sees that it has plain values.
            else:
                dtype = kwargs.get("dtype") or first.dtype
                return tree_map_only(QTensor, lambda q: cls(q, dtype), found)
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs))
        return func(*args, **kwargs)


def with_scales_by_row(q: QTensor) -> QTensor:
    """The same values, with f32 scales that no two rows share."""
    spec, (rows, columns) = q.spec, fold(q.shape)
    if spec.is_written or not spec.block or spec._info.rotate_rows * spec._info.rotate_columns > 1:
        raise ValueError("its scales cannot be multiplied out")
    height, width = spec._info.block_rows, spec._info.block_columns

    def by_row(grid: Any) -> Tensor:
        plain = torch.as_tensor(grid).as_subclass(Tensor)
        return plain.reshape(-(-rows // height), -1)[torch.arange(rows) // height]

    planes = planes_of(q)
    scales = by_row(q.scales) * planes.get("tensor_scale", 1)
    element = spec._info.element.decode()
    keys = f"block={width if width < columns else 'row'}"
    own = as_spec(f"{element}{',' if ':' in element else ':'}{keys}")
    zeros = by_row(planes["zeros"]) if "zeros" in planes else None
    return QTensor(own, q.shape, planes["codes"], scales=scales, zeros=zeros)


def joined(parts: list[QTensor], axis: int = 0) -> QTensor:
    """Experts that were quantized apart each have a tensor scale, where a stack has only one."""
    try:
        return concatenate(parts, axis=axis)
    except ValueError:
        return concatenate(map(with_scales_by_row, parts), axis=axis)


def stacked(parts: list[QTensor], axis: int = 0) -> QTensor:
    if axis != 0:
        raise ValueError("codes stack only along a new first axis")
    return joined([reshaped(q, (1, *q.shape)) for q in parts])


def cut(q: QTensor, sizes: int | list[int], axis: int = 0) -> list[QTensor]:
    length = q.shape[axis]
    sizes = [sizes] * -(-length // sizes) if isinstance(sizes, int) else sizes
    starts = [sum(sizes[:i]) for i in range(len(sizes) + 1)]
    before = (slice(None),) * (axis % q.ndim)
    return [q[(*before, slice(a, b))] for a, b in zip(starts, starts[1:], strict=False)]


def squeezed(q: QTensor, axis: int) -> QTensor:
    shape = list(q.shape)
    return reshaped(q, tuple(shape)) if shape.pop(axis) == 1 else q


def transposed(q: QTensor, first: int, second: int) -> QTensor:
    if {first % q.ndim, second % q.ndim} != {q.ndim - 2, q.ndim - 1}:
        raise ValueError("only the last two axes of codes trade places")
    return codes_by_outputs(q, TRANSPOSED)[0]


MOVES: dict[Any, Callable[..., Any]] = {
    aten.alias.default: lambda q: q,
    aten.detach.default: lambda q: q,
    aten.clone.default: lambda q, **_: q,
    aten._to_copy.default: lambda q, device=None, **_: q.to(device) if device else q,
    aten.cat.default: joined,
    aten.stack.default: stacked,
    aten.split.Tensor: cut,
    aten.split_with_sizes.default: cut,
    aten.squeeze.dim: squeezed,
    aten.transpose.int: transposed,
}
