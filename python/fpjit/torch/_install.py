"""Gives a parameter's place in a module its roundings."""

from typing import Any

from torch import nn

from ._layer import RoundingLayer, layer_class, role_name
from ._linear import Linear, PackedLinear, TransposedLinear
from ._packed_weight import PackedWeight
from ._selection import Slot
from ._use import Roles


def rounding_class(module: nn.Module, names: tuple[str, ...]) -> type:
    kind: Any = type(module)
    bases = vars(kind).get("_made_from", [(kind,)])[0]
    if bases[-1] in (nn.Linear, Linear, PackedLinear):
        is_packed = isinstance(module._parameters.get("weight"), PackedWeight)
        bases = (PackedLinear if is_packed else Linear,)
        if names == ("weight",):
            return bases[0]
    elif not issubclass(kind, RoundingLayer):
        is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
        bases = (TransposedLinear if is_conv1d else RoundingLayer, kind)
    return layer_class(bases, names)


def install(slot: Slot, layer: int, roles: Roles) -> None:
    module: Any = slot.module
    layers = module._layers if isinstance(module, RoundingLayer) else {}
    module.__class__ = rounding_class(module, tuple(sorted({*layers, slot.name})))
    module._layers = {**module._layers, slot.name: layer}
    # All at once, since a recipe and the other roles exclude each other.
    for role, held in roles._asdict().items():
        held = held and held.train(module.training)
        nn.Module.__setattr__(module, role_name(slot.name, role), held)
