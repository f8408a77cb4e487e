"""Layers that round some of their tensors, each with a quantizer of its own."""

from typing import Any, ClassVar

from torch import nn

from ._quantizer import FakeQuantize, as_quantizer

ROLES = ("weights", "activations", "gradients")


class RoundingLayer(nn.Module):
    """Whatever is assigned to a role becomes a FakeQuantize or None."""

    _roles: ClassVar[tuple[str, ...]] = ROLES

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ROLES:
            if name not in self._roles:
                raise AttributeError(f"a {type(self).__name__} has no rounding for {name}")
            value = as_quantizer(value)
            if value is not None:
                self._check_role(name, value)
        super().__setattr__(name, value)

    def _check_role(self, role: str, quantizer: FakeQuantize) -> None:
        if self._modules.get("recipe") is not None:
            raise ValueError(f"a layer with a recipe takes no {role}: pass recipe=None to drop it")
        if role == "gradients" and (quantizer._estimator or quantizer._clip is not None):
            raise ValueError("gradient='dge' and clip are for weights and activations only")
        for other in self._roles:
            held = None if other == role else getattr(self, other, None)
            if held is not None and held.scaling and held.scaling is quantizer.scaling:
                raise ValueError(
                    f"{other} and {role} have the same ScalingState, so one's magnitudes would "
                    "set the other's scale: give each its own"
                )
