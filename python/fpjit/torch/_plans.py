"""Plans, which give a spec or None to each parameter by name, as a sweep's does."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import nn

from .._graph import transposed_spec
from .._spec import Spec, SpecLike, as_spec
from ._layers import tensor_names, weight_name

Plan: TypeAlias = Mapping[str, SpecLike]


def read_plan(
    plan: Plan, model: nn.Module, layers: dict[nn.Module, list[str]]
) -> dict[nn.Module, Spec | None]:
    """For each layer that the plan covers, the spec of its weight with a row for each output."""
    known = tensor_names(model)
    for name in plan:
        if name not in known:
            raise ValueError(f"weights has {name!r}, which is the name of no parameter or buffer")
    specs = {name: None if spec is None else as_spec(spec) for name, spec in plan.items()}
    # A checkpoint holds a tied parameter under only one of its names.
    parameters = model.named_parameters(remove_duplicate=False)
    aliases = {id(parameter): name for name, parameter in parameters if name in specs}
    chosen: dict[nn.Module, Spec | None] = {}
    layer: Any
    for layer, names in layers.items():
        own = (name for name in map(weight_name, names) if name in specs)
        if found := next(own, aliases.get(id(layer.weight))):
            spec = specs[found]
            # A plan's blocks are those of the parameter as it is stored.
            chosen[layer] = spec if isinstance(layer, nn.Linear) else spec and transposed_spec(spec)
    return chosen
