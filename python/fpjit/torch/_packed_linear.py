"""A linear layer for inference, which keeps only the codes of its weights."""

from typing import Any

from torch import Tensor, nn

from .._graph import transposed_spec
from .._launch import ir_type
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
    # Whether it stands for a Conv1D, whose weight has a row for each input in a checkpoint.
    _loads_transpose = False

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

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Splits a QTensor into the weight's entries. The dict is PyTorch's own copy."""
        key = f"{prefix}weight"
        if isinstance(state_dict.get(key), QTensor):
            try:
                state = self.weight._state_of(self._fitting(state_dict.pop(key)))
            except ValueError as error:
                error_msgs.append(f"{key}: {error}")
                state = self.weight._export_state()  # So that no key is also called missing.
            state_dict.update({f"{key}.{name}": part for name, part in state.items()})
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _fitting(self, saved: QTensor) -> QTensor:
        """A checkpoint's weight, with a row for each output."""
        shape, spec = self.weight.shape, self.weight.spec
        if self._loads_transpose:
            shape, spec = shape[::-1], transposed_spec(spec)
        if saved.shape != shape:
            raise ValueError(f"the saved codes have the shape {saved.shape}, but it needs {shape}")
        if (found := ir_type(saved._operand.layout)) != spec:
            raise ValueError(
                f"the saved codes are {found}, but this layer's are {spec}: pack the model with "
                "the file's specs"
            )
        return saved.T if self._loads_transpose else saved
