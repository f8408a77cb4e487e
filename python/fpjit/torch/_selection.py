"""Which of a model's parameters are rounded, and the line that says so."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from .._classify import EMBEDDING, LINEAR, OTHER, classify, is_convolution, layers_of
from .._spec import Spec, SpecLike, as_spec
from ._arguments import FLOATS
from ._codes import Form
from ._layer import RoundingLayer, role_name
from ._orientation import shape_by_outputs
from ._packed_weight import PackedWeight
from ._use import Roles

Plan: TypeAlias = Mapping[str, SpecLike]
Patterns: TypeAlias = str | Iterable[str]


class Slot(NamedTuple):
    """A parameter's place in a module."""

    module: nn.Module
    name: str
    layer: int

    @property
    def is_installed(self) -> bool:
        return isinstance(self.module, RoundingLayer) and self.name in self.module._layers

    @property
    def roles(self) -> Roles:
        return self.module._roles(self.name) if self.is_installed else Roles()  # type: ignore[operator]

    @property
    def inference_roles(self) -> Roles:
        roles = self.roles
        return roles if roles.recipe is None else Roles(roles.recipe.y[1], roles.recipe.y[0])

    @property
    def has_products(self) -> bool:
        return self.layer not in (EMBEDDING, OTHER)


@dataclass(eq=False)
class Weight:
    """A parameter, with each of its names and places."""

    tensor: Any
    role: str = "weight"
    names: list[str] = field(default_factory=list)
    slots: dict[Slot, str] = field(default_factory=dict)  # With the first name of each.

    @property
    def layer(self) -> int:
        if self.is_packed:
            return int(self.tensor._layer)
        return next((slot.layer for slot in self.slots if slot.has_products), LINEAR)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.tensor, PackedWeight)

    @property
    def is_converted(self) -> bool:
        return any(slot.roles != Roles() for slot in self.slots)

    @property
    def is_rounded(self) -> bool:
        roles = [slot.roles for slot in self.slots]
        return self.is_packed or any(each.weights or each.recipe for each in roles)

    @property
    def is_linear(self) -> bool:
        return any(slot.has_products for slot in self.slots) and not is_convolution(self.layer)

    @property
    def is_gathered(self) -> bool:
        return any(slot.layer == EMBEDDING for slot in self.slots)

    def form_for(self, spec: str) -> Form:
        # An embedding reads plain codes, which can be cut into rows.
        is_prepacked = self.is_linear and not self.is_gathered and self.tensor.ndim <= 3
        return Form(spec, shape_by_outputs(self.tensor.shape, self.layer), is_prepacked, [])


def find_weights(model: nn.Module) -> list[Weight]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A lazy parameter has no shape yet.
    shapes = {name: (2, 2) if is_lazy(x) else tuple(x.shape) for name, x in parameters.items()}
    verdicts = classify(shapes, layers_of(model))
    heads = output_layers(model)
    weights: dict[int, Weight] = {}
    for name, tensor in parameters.items():
        path, _, leaf = name.rpartition(".")
        module, (role, layer) = model.get_submodule(path), verdicts[name]
        if tensor.ndim < 2 and not is_lazy(tensor):
            layer = OTHER
        elif name == "weight":  # The model is a single layer, so the caller can only mean this.
            role = "weight"
        elif module in heads and role == "weight":
            role = "head"
        weight = weights.setdefault(id(tensor), Weight(tensor))
        weight.role = role if weight.role == "weight" else weight.role
        weight.names.append(name)
        weight.slots.setdefault(Slot(module, leaf, layer), name)
    return list(weights.values())


def is_lazy(tensor: Any) -> bool:
    return isinstance(tensor, nn.parameter.UninitializedParameter)


def output_layers(model: nn.Module) -> list[Any]:
    """A model of transformers knows its head, as a file's config does."""
    getters = [getattr(type(module), "get_output_embeddings", None) for module in model.modules()]
    return [get(module) for get, module in zip(getters, model.modules(), strict=True) if get]


def matches(name: str, pattern: str) -> bool:
    """A pattern for a module covers all that is inside it."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def covered(model: nn.Module, weights: list[Weight], option: str, given: Patterns) -> set[Weight]:
    """A tied weight is covered under any of its names."""
    patterns = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    found: set[Weight] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{option} takes patterns of names, not {type(pattern).__name__}")
        hits = {w for w in weights if any(matches(name, pattern) for name in w.names)}
        if option == "also":
            # A module stands for its matrices. Its vectors must be named themselves.
            named = {w for w in hits if any(fnmatchcase(name, pattern) for name in w.names)}
            hits = named | {w for w in hits if w.tensor.ndim > 1} or hits
        if not hits and not (option == "skip" and any(matches(name, pattern) for name in buffers)):
            raise ValueError(
                f"{option} has {pattern!r}, which matches no layer's or parameter's name"
            )
        found |= hits
    return found


def read_plan(plan: Plan, model: nn.Module, weights: list[Weight]) -> dict[Weight, Spec | None]:
    by_name = {name: weight for weight in weights for name in weight.names}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    specs: dict[Weight, Spec | None] = {}
    for name, given in plan.items():
        spec, weight = None if given is None else as_spec(given), by_name.get(name)
        if name in buffers and spec is not None:
            raise ValueError(f"weights has {name!r}, which is a buffer: only parameters can round")
        if weight is None and name not in buffers:
            raise ValueError(f"weights has {name!r}, which is the name of no parameter or buffer")
        if weight is None:
            continue
        if specs.setdefault(weight, spec) != spec:
            raise ValueError(f"weights gives different specs to {' and '.join(weight.names)}")
        if weight.is_packed and spec != weight.tensor.spec:
            raise ValueError(f"weights has {name!r}, which is packed as {weight.tensor.spec}")
    return specs


def obstacle(weight: Weight) -> str | None:
    tensor = weight.tensor
    if is_lazy(tensor):
        return "it is lazy, and has not run yet"
    if type(tensor) is not nn.Parameter:
        return f"it is a {type(tensor).__name__}, not a plain Parameter"
    if tensor.dtype not in FLOATS:
        return f"it holds {tensor.dtype}, which may be another tool's codes"
    for slot in weight.slots:
        module, name = slot.module, slot.name
        others = (*module._parameters, *module._buffers, *vars(module))
        for other in others:
            if other.startswith(f"{name}_scale") and getattr(module, other) is not None:
                return f"it has a {other}, and so holds another tool's codes"
        if hasattr(module, "_c"):
            return "its module is compiled by TorchScript"
        if not slot.is_installed:
            for key in (role_name(name, role) for role in Roles._fields):
                if hasattr(module, key):
                    return f"its module already has an attribute {key}"
    return None


def check_roundable(weight: Weight) -> None:
    if cause := obstacle(weight):
        raise ValueError(f"{weight.names[0]} cannot be rounded, since {cause}: skip it")


def summary(weights: list[Weight], verb: str, taken: list[Weight]) -> str:
    """Of the whole model, with what earlier calls did."""

    def size(some: Iterable[Weight]) -> int:
        return sum(weight.tensor.numel() for weight in some if not is_lazy(weight.tensor))

    share = size(taken) / max(size(weights), 1)
    line = f"fpjit: {verb} {counted(len(taken), 'tensor')} with {100 * share:.3g}% of the values"
    chosen = set(taken)
    kept = Counter(weight.role for weight in weights if weight not in chosen)
    listed = ", ".join(counted(count, role) for role, count in kept.items())
    return f"{line}; kept {listed}" if kept else line


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
