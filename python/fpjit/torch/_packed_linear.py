"""A linear layer for inference, which keeps only the codes of its weights."""

from torch import Tensor, nn

from .._qtensor import QTensor
from ._arguments import check_floats
from ._packed_weight import PackedWeight
from ._quantizer import Rounding
from ._roles import RoundingLayer


class PackedLinear(RoundingLayer):
    """Computes x @ weight.T + bias from the codes, in x's dtype. `activations` rounds x first.

    The weight is a QTensor with a row for each output, or another PackedLinear's, to share it.
    """

    _roles = ("activations",)

    def __init__(
        self,
        weight: QTensor | PackedWeight,
        bias: Tensor | None = None,
        *,
        activations: Rounding = None,
    ) -> None:
        super().__init__()
        self.weight = weight if isinstance(weight, PackedWeight) else PackedWeight(weight)
        self.out_features, self.in_features = self.weight.shape
        if bias is not None:
            check_floats(bias, "bias")
            if bias.shape != (self.out_features,):
                raise ValueError(
                    f"bias must have the shape ({self.out_features},), not {tuple(bias.shape)}"
                )
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach())
        self.bias: nn.Parameter | None
        self.register_parameter("bias", bias)
        self.activations = activations

    def forward(self, input: Tensor) -> Tensor:
        check_floats(input, "the input")
        if not input.ndim or input.shape[-1] != self.in_features:
            raise ValueError(
                f"the input needs rows of {self.in_features}, but its shape is {tuple(input.shape)}"
            )
        x = input if self.activations is None else self.activations(input)
        return self.weight._linear(x, self.bias)
