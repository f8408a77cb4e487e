"""Linear layers, whose own forward pass needs no stand-in for the weight."""

from typing import Any

import torch
from torch import Tensor, nn

from .._classify import LINEAR, TRANSPOSED
from .._qtensor import QTensor
from ._arguments import check_floats
from ._layer import RoundingLayer, rounded_attribute
from ._packed_weight import PackedWeight
from ._quantizer import Rounding
from ._stand_in import StandIn, plain
from ._use import flipped, linear, packed_linear


class LinearLayer(RoundingLayer):
    weight = rounded_attribute("weight")
    bias: Any
    weights: Rounding
    activations: Rounding
    gradients: Rounding
    recipe: Any
    _rounds_any_weight = True

    def _multiply(self, x: Tensor, is_transposed: bool) -> Tensor:
        parameters = self._parameters
        weight: Any = parameters.get("weight")
        is_own = "bias" in parameters and "bias" not in self._layers
        bias = parameters["bias"] if is_own else plain(self.bias)
        if type(weight) is PackedWeight:
            activations = self._modules.get("activations")
            x = x if activations is None else activations(x)
            return packed_linear(x, weight, bias, None, is_transposed)
        weight = self.weight if weight is None else weight
        use = weight.use if isinstance(weight, StandIn) else self._use("weight", weight)
        return linear(x, flipped(use) if is_transposed else use, bias)


class Linear(LinearLayer, nn.Linear):
    """torch.nn.Linear on rounded values.

    `weights`, `activations` and `gradients` are each a spec, a ScalingState, a FakeQuantize or
    None. The last rounds the result's gradient, for both products of the backward pass.
    """

    _layers = {"weight": LINEAR}  # noqa: RUF012

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weights: Rounding = None,
        activations: Rounding = None,
        gradients: Rounding = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        nn.Linear.__init__(self, in_features, out_features, bias, device, dtype)
        self.weights, self.activations, self.gradients = weights, activations, gradients

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input, False)


class TransposedLinear(LinearLayer):
    """What GPT-2's Conv1D also becomes. Its weight has a row for each input."""

    _layers = {"weight": TRANSPOSED}  # noqa: RUF012

    def __repr__(self) -> str:
        """Conv1D's own would hide the roundings."""
        return nn.Module.__repr__(self)

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, True)


class PackedLinear(LinearLayer, nn.Linear):
    """Computes x @ weight.T + bias from the codes, in x's dtype. `activations` rounds x first.

    The weight is a QTensor with a row for each output, or another packed layer's, to share it.
    """

    _layers = {"weight": LINEAR}  # noqa: RUF012

    def __init__(
        self,
        weight: QTensor | PackedWeight,
        bias: Tensor | None = None,
        *,
        activations: Rounding = None,
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(weight, QTensor | PackedWeight):
            raise TypeError(f"the weight must be a QTensor, not {type(weight).__name__}")
        if weight.ndim != 2:
            raise ValueError(f"the weight must be a matrix, but its shape is {tuple(weight.shape)}")
        if bias is not None:
            check_floats(bias, "bias")
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach())
        if isinstance(weight, QTensor):
            weight = PackedWeight._of_matrix(weight, torch.float32 if bias is None else bias.dtype)
        shape = weight._codes.form.shape
        self.out_features, self.in_features = shape
        if bias is not None and bias.shape != shape[:1]:
            raise ValueError(f"bias must have the shape {shape[:1]}, not {tuple(bias.shape)}")
        if weight._layer != LINEAR:
            weight = PackedWeight(weight._data, weight._form, LINEAR, shape, weight.dtype)
        self.weight = weight
        self.register_parameter("bias", bias)
        self.activations = activations

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input, False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In version 1 of pickles, the weight is a module, and this also stands for a Conv1D."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        weight: Any = self._modules.pop("weight", None)
        if vars(self).pop("_loads_transpose", False):
            shape = weight.shape[::-1]
            weight = PackedWeight(weight._data, weight._form, TRANSPOSED, shape, weight.dtype)
            self.__class__ = TransposedLinear  # type: ignore[assignment]
        if weight is not None:
            self._parameters["weight"] = weight
