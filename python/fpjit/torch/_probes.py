"""A twin of a model that reports what enters and leaves its weights' products."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._classify import CONVOLUTION, is_convolution
from .._matmul import matmul
from ._install import install
from ._orientation import by_outputs
from ._selection import Weight, find_weights
from ._threads import hosted
from ._use import Roles

Model = TypeVar("Model", bound=nn.Module)


class Product(NamedTuple):
    """One use of a weight, whose rows fall into `parts`: its experts or its groups, or just one."""

    name: str
    parts: int
    first: int  # Of those that this use has.
    x: Tensor  # For each of them, a row for each token.
    y: Tensor  # With the outputs along its last axis, unless it is a convolution's.


Listener = Callable[[Product], None]


def twin_of(model: Model) -> Model:
    """It shares every tensor, and is in evaluation mode."""
    held = [x for module in model.modules() for x in vars(module).values()]
    tensors = [*model.parameters(), *model.buffers(), *(x for x in held if isinstance(x, Tensor))]
    return copy.deepcopy(model, {id(x): x for x in tensors}).eval()


def times(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices. On some CPUs our product has over twice the speed of PyTorch's."""
    return matmul(hosted(a), b, to=a.dtype) if a.is_cpu else a @ b


class FrozenProduct(torch.autograd.Function):
    """The second matrix gets no gradient."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(b)
        return times(a.detach(), b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return times(gradient, ctx.saved_tensors[0].T), None


class LinearProbe(nn.Module):
    """It has the place of a recipe, which gets each linear product, an expert at a time."""

    def __init__(self, weight: Weight, listener: Listener) -> None:
        super().__init__()
        self.name, self.listener = weight.names[0], listener
        self.rows = by_outputs(weight.tensor.detach(), weight.layer)

    def forward(self, x: Tensor, matrix: Tensor) -> Tensor:
        flat, rows = x.reshape(-1, x.shape[-1]), self.rows
        y: Tensor = FrozenProduct.apply(flat, matrix.detach().T)
        # A slice or a transpose of the weight has other inputs than its columns.
        if (matrix.shape, matrix.stride()) == (rows.shape[-2:], rows.stride()[-2:]) and x.numel():
            parts = len(rows) if rows.ndim == 3 else 1
            offset = int(matrix.storage_offset() - rows.storage_offset())
            first = offset // rows.stride(0) if parts > 1 else 0
            self.listener(Product(self.name, parts, first, flat[None], y))
        return y.view(*x.shape[:-1], len(matrix))


def probe_convolution(weight: Weight, module: Any, listener: Listener) -> None:
    def hook(_: Any, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        # Weights that each pick one input give the patches, whatever the strides and the padding.
        x, shape, groups = inputs[0].detach(), weight.tensor.shape[1:], module.groups
        picks = torch.eye(shape.numel()).to(x).repeat(groups, 1).view(-1, *shape)
        patches = module._conv_forward(x, picks, None).movedim(-len(shape), 0)
        patches = patches.reshape(groups, shape.numel(), -1).mT
        listener(Product(weight.names[0], groups, 0, patches, y))

    module.register_forward_hook(hook)


def probed_twin(model: Model, names: Iterable[str], listener: Listener) -> Model:
    """Those weights are not rounded in it."""
    twin, wanted = twin_of(model), set(names)
    config: Any = getattr(twin, "config", None)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    for weight in find_weights(twin):
        for slot in weight.slots if weight.names[0] in wanted else ():
            is_linear = slot.has_products and not is_convolution(weight.layer)
            probe = LinearProbe(weight, listener) if is_linear else None
            install(slot, weight.layer, Roles(recipe=probe))
            if weight.layer == CONVOLUTION and hasattr(slot.module, "_conv_forward"):
                probe_convolution(weight, slot.module, listener)
    return twin


def read_batches(batches: Iterable[Any], name: str) -> list[Any]:
    """A tensor or a mapping by itself is one batch."""
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(f"{name} takes batches for the model, not a {type(batches).__name__}")
    found = [batches] if isinstance(batches, Tensor | Mapping) else list(batches)
    for batch in found:
        if not isinstance(batch, Tensor | Mapping | tuple | list):
            raise TypeError(
                f"a batch of {name} is a tensor, or a tuple or a mapping of the model's arguments, "
                f"not a {type(batch).__name__}"
            )
    if not found:
        raise ValueError(f"{name} has no batch")
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in found]


def run_batch(model: nn.Module, batch: Any, **more: Any) -> Any:
    device = next(model.parameters()).device
    batch = tree_map_only(Tensor, lambda x: x.to(device), batch)
    if isinstance(batch, dict):
        return model(**batch | more)
    return model(batch, **more) if isinstance(batch, Tensor) else model(*batch, **more)


def token_mask(batch: Any) -> Tensor | None:
    """Which of a batch's tokens are not padding, if any are."""
    mask = batch.get("attention_mask") if isinstance(batch, dict) else None
    return mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all() else None


def real_rows(product: Product, mask: Tensor | None) -> Tensor:
    x = product.x.detach()
    is_by_token = mask is not None and product.parts == 1 and x.shape[1] == mask.numel()
    return x[:, mask.flatten().to(x.device)] if mask is not None and is_by_token else x
