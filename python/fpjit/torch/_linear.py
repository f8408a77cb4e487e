"""Linear layers that round their weights, activations and gradients."""

from typing import Any

from torch import Tensor, nn

from ._quantizer import Rounding
from ._roles import RoundingLayer


class RoundedProduct(RoundingLayer):
    """What a layer does, whichever way its weight is stored."""

    weight: Tensor
    bias: Any
    weights: Rounding
    activations: Rounding
    gradients: Rounding
    recipe: Any

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        if (recipe := self._modules.get("recipe")) is not None:
            product: Tensor = recipe(x, weight)
            return product if self.bias is None else product + self.bias.to(product.dtype)
        x = x if self.activations is None else self.activations(x)
        weight = weight if self.weights is None else self.weights(weight)
        if self.gradients is None:
            return nn.functional.linear(x, weight, self.bias)
        y: Tensor = self.gradients._round_gradient(nn.functional.linear(x, weight))
        # Added last, so that the bias gets the unrounded gradient.
        return y if self.bias is None else y + self.bias.to(y.dtype)


class Linear(RoundedProduct, nn.Linear):
    """torch.nn.Linear on rounded values.

    `weights`, `activations` and `gradients` are each a spec, a ScalingState, a FakeQuantize or
    None. The last rounds the result's gradient, for both products of the backward pass.
    """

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
        return self._multiply(input, self.weight)


class TransposedLinear(RoundedProduct):
    """Stands for GPT-2's Conv1D, whose weight has a row for each input."""

    def extra_repr(self) -> str:
        return "in_features={}, out_features={}".format(*self.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self.weight.T)
