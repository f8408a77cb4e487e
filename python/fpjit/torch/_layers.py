"""Finds a model's linear layers, and puts others in their places."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ._linear import Linear, TransposedLinear
from ._packed_weight import PackedWeight

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def conv1d_class(module: nn.Module) -> Any:
    """The Conv1D of transformers, if the module is one."""
    for kind in type(module).__mro__:
        if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
            return kind
    return None


def plain_class(module: nn.Module) -> Any:
    """The kind of linear layer that the module is, or None."""
    for kind in (Linear, TransposedLinear, nn.Linear):
        if isinstance(module, kind):
            return kind
    return conv1d_class(module)


def weight_by_outputs(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.detach()
    return weight if isinstance(layer, nn.Linear) else weight.T


def obstacle(layer: Any) -> str | None:
    """What would be lost with the layer."""
    if type(layer).forward is not plain_class(layer).forward or "forward" in vars(layer):
        return "it has a forward of its own"
    if isinstance(layer.weight, nn.parameter.UninitializedParameter):
        return "it is lazy, and has not run yet"
    if type(layer.weight) is not nn.Parameter or not isinstance(layer.bias, nn.Parameter | None):
        return "its weight or bias is no plain Parameter"
    if any(getattr(layer, hooks) for hooks in HOOKS):
        return "it has hooks"
    return None


def check_replaceable(layer: nn.Module, name: str) -> None:
    if cause := obstacle(layer):
        raise ValueError(f"{name or 'the layer'} cannot be replaced, since {cause}: skip it")


def weight_name(layer_name: str) -> str:
    return f"{layer_name}.weight" if layer_name else "weight"


def tensor_names(model: nn.Module) -> set[str]:
    """Of its parameters, buffers and packed weights."""
    modules = model.named_modules(remove_duplicate=False)
    return {
        *(name for name, _ in model.named_parameters(remove_duplicate=False)),
        *(name for name, _ in model.named_buffers(remove_duplicate=False)),
        *(name for name, module in modules if isinstance(module, PackedWeight)),
    }


def matches(name: str, pattern: str) -> bool:
    """A pattern for a module covers all that is inside it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def read_patterns(skip: str | Iterable[str]) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes patterns of names, not {type(pattern).__name__}")
    return patterns


def find_layers(model: nn.Module, skip: str | Iterable[str]) -> dict[nn.Module, list[str]]:
    """Each layer with all its names. One that is skipped under any name is left out."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    # MultiheadAttention reads this layer's weight, and never calls it.
    uncalled = {
        part.out_proj for part in model.modules() if isinstance(part, nn.MultiheadAttention)
    }
    layers: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if plain_class(module):
            layers.setdefault(module, []).append(name)
    skipped: set[nn.Module] = set(uncalled)
    for pattern in read_patterns(skip):
        found = {
            layer
            for layer, names in layers.items()
            if any(matches(name, pattern) or matches(weight_name(name), pattern) for name in names)
        }
        if not found and not any(matches(name, pattern) for name in tensor_names(model)):
            raise ValueError(f"skip has {pattern!r}, which matches no layer's or parameter's name")
        skipped |= found
    chosen = {layer: names for layer, names in layers.items() if layer not in skipped}
    if not chosen:
        raise ValueError("the model has no linear layer to replace")
    return chosen


def replace_layers(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
    for old, new in replacements.items():
        new.train(old.training)
    for parent in list(model.modules()):
        # In evaluation these two would compute from the layers' weights, without calling them.
        if isinstance(parent, nn.TransformerEncoderLayer) and holds_any(parent, replacements):
            parent.activation_relu_or_gelu = 0
        if isinstance(parent, nn.TransformerEncoder) and holds_any(parent, replacements):
            parent.use_nested_tensor = False
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])
    return replacements.get(model, model)


def holds_any(parent: nn.Module, modules: dict[nn.Module, nn.Module]) -> bool:
    return any(module in modules for module in parent.modules())
