"""Makes any module round its weights, by giving it a subclass of its own class.

The rounding belongs to the weight's place in the module. So it holds for whatever tensor a tie, a
checkpoint or sharding puts there.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from . import _products  # noqa: F401  It registers its handlers.
from ._packed_state import export_codes, import_codes
from ._packed_weight import PackedWeight
from ._quantizer import FakeQuantize, as_quantizer
from ._scope import MOVERS, caller_module, is_in_forward
from ._stand_in import StandIn, stand_in
from ._use import Roles, Use

QUANTIZERS = Roles._fields[:3]


def role_name(name: str, role: str) -> str:
    """The attribute that holds a role of the parameter with that name."""
    return role if name == "weight" else f"{name}_{role}"


def rounded_attribute(name: str) -> Any:
    """Pruning and DataParallel put a plain tensor in a parameter's place, which then rounds too."""

    def read(self: Any) -> Any:
        found = self._parameters.get(name)
        if found is None:
            found = vars(self)[name] if name in vars(self) else self.__getattr__(name)
        if found is None or isinstance(found, StandIn):
            return found
        is_used = is_dynamo_compiling() or (
            is_in_forward() and not caller_module().startswith(MOVERS)
        )
        return stand_in(self._use(name, found)) if is_used else found

    def assign(self: Any, value: Any) -> None:
        vars(self)[name] = value

    def remove(self: Any) -> None:
        del vars(self)[name]

    return property(read, assign, remove)


class RoundingLayer(nn.Module):
    """What `convert` and `pack` make of a module. A spec given to a role becomes a FakeQuantize."""

    # For each parameter that it rounds, the kind of layer, which says where the inputs lie.
    _layers: dict[str, int] = {}  # noqa: RUF012
    _rounds_any_weight = False  # Whether its forward pass also rounds a parametrized weight.

    def _roles(self, name: str) -> Roles:
        modules = self._modules
        return Roles(*[modules.get(role_name(name, role)) for role in Roles._fields])

    def _use(self, name: str, source: Tensor) -> Use:
        layer = source._layer if isinstance(source, PackedWeight) else self._layers[name]
        return Use(source, layer, self._roles(name))

    def __setattr__(self, key: str, value: Any) -> None:
        for name in self._layers:
            for role in QUANTIZERS:
                if key == role_name(name, role) and (value := as_quantizer(value)) is not None:
                    self._check_role(name, role, value)
        super().__setattr__(key, value)

    def _check_role(self, name: str, role: str, quantizer: FakeQuantize) -> None:
        roles = self._roles(name)
        if isinstance(self._parameters.get(name), PackedWeight) and role != "activations":
            raise AttributeError(f"a packed layer has no rounding for {role}")
        if roles.recipe is not None:
            raise ValueError(f"a layer with a recipe takes no {role}: pass recipe=None to drop it")
        check_role(role, quantizer)
        for other, held in zip(QUANTIZERS, roles, strict=False):
            if other != role and held and held.scaling and held.scaling is quantizer.scaling:
                raise ValueError(
                    f"{other} and {role} have the same ScalingState, so one's magnitudes would "
                    "set the other's scale: give each its own"
                )

    def __delattr__(self, key: str) -> None:
        is_parametrized = key in self._layers and caller_module() == nn.utils.parametrize.__name__
        if is_parametrized and not (self._rounds_any_weight or is_in_forward()):
            raise ValueError(f"a parametrization would end the rounding of {key}: add it first")
        super().__delattr__(key)

    def register_parameter(self, name: str, param: Any) -> None:
        """A parametrization that lasts for one forward pass hands back what it read."""
        super().register_parameter(name, param.use.source if isinstance(param, StandIn) else param)

    def _packed(self) -> dict[str, PackedWeight]:
        parameters: dict[str, Any] = self._parameters
        return {name: x for name, x in parameters.items() if isinstance(x, PackedWeight)}

    def extra_repr(self) -> str:
        specs = [f"{name}={weight.spec.name!r}" for name, weight in self._packed().items()]
        return ", ".join(filter(None, [super().extra_repr(), *specs]))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._packed().items():
            del destination[prefix + name]
            destination.update(export_codes(weight, prefix + name))

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """The dict is PyTorch's own copy."""
        packed = {prefix + name: weight for name, weight in self._packed().items()}
        for key, weight in packed.items():
            try:
                missing += import_codes(weight, state, key)
            except (ValueError, TypeError) as error:
                errors.append(f"{key}: {error}")
            for other in [other for other in state if f"{other}.".startswith(f"{key}.")]:
                unexpected.append(other)
                del state[other]
        absent: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, absent, unexpected, errors)
        missing += [key for key in absent if key not in packed]

    @staticmethod
    def blank(bases: tuple[type, ...], names: tuple[str, ...]) -> Any:
        """For pickles, which cannot name a class that was made as the program ran."""
        return object.__new__(layer_class(bases, names))

    def __reduce_ex__(self, protocol: Any) -> Any:
        made_from = vars(type(self)).get("_made_from")
        if made_from is None:
            return super().__reduce_ex__(protocol)
        return RoundingLayer.blank, made_from, self.__getstate__()  # type: ignore[no-untyped-call]


def check_role(role: str, quantizer: FakeQuantize) -> None:
    if role == "gradients" and (quantizer._estimator or quantizer._clip is not None):
        raise ValueError("gradient='dge' and clip are for weights and activations only")


def items_of(container: Any) -> Iterator[nn.Module]:
    """The quantizers of a container's own weights are not among its items."""
    roles = {role_name(name, role) for name in container._layers for role in Roles._fields}
    return (item for key, item in container._modules.items() if key not in roles)


@cache
def layer_class(bases: tuple[type, ...], names: tuple[str, ...]) -> type:
    """It keeps the last base's name, by which other libraries know a module."""
    own = bases[-1]
    members: dict[str, Any] = {name: rounded_attribute(name) for name in names}
    members |= {"_made_from": (bases, names), "__module__": own.__module__}
    if issubclass(own, nn.Sequential | nn.ModuleList):
        members |= {"__iter__": items_of, "__len__": lambda self: sum(1 for _ in items_of(self))}
    return type(own)(own.__name__, bases, members)
