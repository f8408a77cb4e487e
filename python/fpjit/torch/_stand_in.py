"""What a forward pass gets when it reads a weight: a tensor that is rounded where it is used.

Asking for its shape rounds nothing, and a write reaches the parameter.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .._classify import LINEAR
from ._use import Roles, Use, flipped, holds_matrices, is_packed, minds_products, values, viewed

FACTS = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "layout"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "register_hook", "_version", "_base"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
}
CASTS = ("to", "type_as", "float", "half", "bfloat16", "double")
LIKE_ANOTHER = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
MEMORY = {"data_ptr", "untyped_storage", "storage_offset", "stride", "is_contiguous"}
WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
VIEWS = {
    *("__getitem__", "select", "narrow", "chunk", "split", "unbind", "expand", "permute"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "movedim"),
    *("view_as", "reshape_as", "expand_as", "T", "mT", "t", "contiguous"),
}

# By the names of PyTorch's functions. A handler returns None to leave the call to `compute`.
HANDLERS: dict[str, Callable[..., Any]] = {}


def handles(*names: str) -> Callable[[Any], None]:
    return lambda handler: HANDLERS.update(dict.fromkeys(names, handler))


class StandIn(Tensor):
    use: Use
    _is_param = True

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if name in FACTS and isinstance(first, StandIn):
            return func(facts_of(first.use), *args[1:], **kwargs)
        if name in MEMORY:
            if "kept" not in vars(first):  # A pointer must outlive this call.
                first.kept = values(first.use)
            return func(first.kept, *args[1:], **kwargs)
        if name in LIKE_ANOTHER and any(isinstance(x, StandIn) for x in args[1:]):
            args = first, *(facts_of(x.use) if isinstance(x, StandIn) else x for x in args[1:])
            if not isinstance(first, StandIn):
                return func(*args, **kwargs)
        found = HANDLERS[name](func, *args, **kwargs) if name in HANDLERS else None
        if found is not None:
            return found
        is_write = name in WRITES or (name.endswith("_") and not name.endswith("__"))
        written = tree_leaves(kwargs.get("out", first if is_write else None))
        if targets := [x for x in written if isinstance(x, StandIn)]:
            return write(func, targets, args, kwargs)
        return compute(func, name, args, kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def name_of(func: Any) -> str:
    """A custom op's has its namespace, so that it is not taken for PyTorch's own."""
    name: str = getattr(func, "_qualified_op_name", func.__name__)
    return func.__self__.__name__ if name == "__get__" else name


def facts_of(use: Use) -> Tensor:
    """A tensor with the use's shape, dtype and device."""
    source = use.source
    if not is_packed(use):
        return viewed(use, source)
    shape = tuple(source.shape)
    if use.experts is not None:
        shape = (*torch.as_tensor(use.experts).shape, *shape[1:])
    # Native code that reads this memory itself must not get plausible numbers.
    blank: Tensor = source._data.new_full((), torch.nan, dtype=source.dtype).expand(shape)
    return blank.transpose(-2, -1) if use.is_flipped else blank


def stand_in(use: Use) -> Tensor:
    memory = facts_of(use)
    if torch.compiler.is_dynamo_compiling():
        # Dynamo passes __torch_function__ by for a few ops. Where it does not, this is dead code.
        quantizer = use.roles.weights
        has_state = quantizer is not None and quantizer._handle is not None
        memory = memory * torch.nan if has_state else values(use)
    elif type(memory) not in (Tensor, torch.nn.Parameter):
        # Such as torch.export's fake tensors, which cannot take another class.
        with _disable_current_modes():
            memory = torch.full((), torch.nan).as_subclass(StandIn)
        memory.use = use
        return memory
    made = memory.as_subclass(StandIn)
    made.use = use
    return made


def plain(x: Any) -> Any:
    return values(x.use) if isinstance(x, StandIn) else x


def write(func: Any, targets: list[StandIn], args: Any, kwargs: Any) -> Any:
    if any(target.use.is_lost_view for target in targets):
        raise ValueError(
            "this is a view of a weight's rounded values, so a write cannot reach the weight: "
            "assign to an index of the weight itself"
        )

    def operand(x: StandIn) -> Any:
        return viewed(x.use, x.use.source) if any(x is target for target in targets) else plain(x)

    args, kwargs = tree_map_only(StandIn, operand, (args, kwargs))
    found = func(*args, **kwargs)
    return targets[0] if isinstance(found, Tensor) else found


def compute(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A view or a result of the same shape is still the weight, to the product that follows."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    stand_ins = [x for x in tensors if isinstance(x, StandIn)]
    use = next((x.use for x in stand_ins if minds_products(x.use)), stand_ins[0].use)
    args, kwargs = tree_map_only(StandIn, plain, (args, kwargs))
    found, roles = func(*args, **kwargs), Roles(None, *use.roles[1:])
    if name in VIEWS:
        is_lost = use.is_lost_view or is_packed(use) or use.roles.weights is not None
        return tree_map_only(
            Tensor, lambda x: stand_in(Use(x, LINEAR, roles, None, False, is_lost)), found
        )
    if not minds_products(use):
        return found
    is_derived = isinstance(found, Tensor) and (name in CASTS or name not in HANDLERS)
    if is_derived and found.is_floating_point() and found.shape == facts_of(use).shape:
        return stand_in(Use(found, LINEAR, roles))
    if len(tensors) > 1 and name not in LIKE_ANOTHER and not torch.compiler.is_compiling():
        warnings.warn(
            f"{name} sees a weight's values, but is no product whose activations and gradients "
            "fpjit can round",
            stacklevel=3,
        )
    return found


# ---- Steps that leave the weight unrounded until it is used. ----


@handles("T", "mT", "t", "transpose")
def transpose(func: Any, weight: Any, *axes: Any, **named: Any) -> Tensor | None:
    rank, name = weight.ndim, name_of(func)
    axes = (*axes, *named.values())
    swaps = {axis % rank for axis in axes} == {rank - 2, rank - 1} if axes else rank == 2
    if holds_matrices(weight.use) and (swaps or name == "mT"):
        return stand_in(flipped(weight.use))
    return None


@handles("__getitem__")
def index(func: Any, weight: Any, key: Any) -> Tensor | None:
    if not isinstance(weight, StandIn):
        return None
    use = weight.use
    is_list = isinstance(key, Tensor) and key.ndim < 2 and key.dtype in (torch.int32, torch.int64)
    if not holds_matrices(use) or use.source.ndim != 3 or use.experts is not None:
        return None
    if is_list or (type(key) is int and -len(weight) <= key < len(weight)):
        return stand_in(Use(use.source, use.layer, use.roles, key, *use[4:]))
    return None


@handles("detach", "data")
def detach(func: Any, weight: Any) -> Tensor:
    use = weight.use
    return weight if is_packed(use) else stand_in(Use(use.source.detach(), *use[1:]))


@handles(*CASTS)
def cast(func: Any, weight: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not isinstance(weight, StandIn):
        return None
    probe = func(facts_of(weight.use).new_empty(0), *args, **kwargs)
    return weight if (probe.dtype, probe.device) == (weight.dtype, weight.device) else None
