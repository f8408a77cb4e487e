"""A matrix of codes in a module. It is prepacked in memory, and plain wherever it is saved."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .._graph import parse_graph
from .._launch import Launch, ir_type
from .._layout import packed_blueprint, roles_of
from .._prepack import prepack
from .._qtensor import QTensor, wrap
from .._spec import Spec, as_spec
from .._torch import locate_tensor
from ._arguments import refuse_export, tensor_text, text_tensor
from ._packed_product import packed_product, weight_layout
from ._saving import SavedModule
from ._tangents import with_tangent

# QTensor's name for each plane.
PLANE_NAMES = {
    "codes": "codes",
    "scales": "scale_codes",
    "zeros": "zeros",
    "tensor_scale": "tensor_scale",
}


class PackedWeight(SavedModule):
    """The codes of a PackedLinear, with a row for each output.

    Layers whose weights are tied share one.
    """

    def __init__(self, q: QTensor) -> None:
        super().__init__()
        if not isinstance(q, QTensor):
            raise TypeError(f"the weight must be a QTensor, not {type(q).__name__}")
        if q.ndim != 2:
            raise ValueError(f"the weight must be a matrix, but its shape is {q.shape}")
        self.shape, self._spec = q.shape, str(ir_type(q._operand.layout))
        self._names = [PLANE_NAMES[role] for role in roles_of(self.spec)]
        self._adopt(self._planes_of(q))

    @property
    def spec(self) -> Spec:
        return as_spec(self._spec)

    @property
    def device(self) -> torch.device:
        return self._planes[0].device

    @property
    def nbytes(self) -> int:
        """Of the memory that it holds."""
        return sum(plane.numel() for plane in self._planes)

    def extra_repr(self) -> str:
        return f"{self._spec!r}, shape={self.shape}"

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("a PackedWeight is no array: to_qtensor() gives what fpjit's calls take")

    def to_qtensor(self) -> QTensor:
        """A copy of the plain codes and scales."""
        place, _ = locate_tensor(self._planes[0])
        sizes = tuple(plane.numel() for plane in self._planes)
        layout = weight_layout(place, self._spec, self.shape, tuple(self._kinds), sizes)
        plain = packed_blueprint(place, self.spec, self.shape, ()).allocate()
        copy = parse_graph(f"%w = input {self._spec}\noutput %w")
        Launch(copy, [layout], [plain.layout]).run((*self._planes, *plain.arrays), None)
        return wrap(plain)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        refuse_export("prepacked weights")
        facts = self._spec, self.shape, self._kinds, True
        y = packed_product(x, self._planes, bias, *facts)
        y = with_tangent(y, x, lambda tangent: packed_product(tangent, self._planes, None, *facts))
        return with_tangent(y, bias, lambda tangent: tangent.to(y.dtype).expand_as(y).clone())

    # A backward pass could not save planes that were made in inference mode.
    @torch.inference_mode(False)
    def _adopt(self, plain: dict[str, Tensor]) -> None:
        prepacked = prepack(QTensor(self._spec, self.shape, **plain).T)._operand
        planes = prepacked.layout.planes
        self._kinds = [plane.kind for plane in planes]
        self._planes: list[Tensor] = [
            array[: plane.bytes] for array, plane in zip(prepacked.arrays, planes, strict=True)
        ]

    def _planes_of(self, q: QTensor) -> dict[str, Tensor]:
        return {name: as_tensor(getattr(q, name)) for name in self._names}

    def _plain(self, device: Any) -> dict[str, Tensor]:
        q = self.to_qtensor()
        return {name: getattr(q, name).to(device) for name in self._names}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        """Codes have no dtype to change, but each device has an order of its own."""
        device = fn(self._planes[0][:0]).device
        if device != self.device:
            self._adopt(self._plain(device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_kinds": None, "_planes": self._plain(self.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._adopt(state["_planes"])

    def _state_names(self) -> list[str]:
        return ["spec", *self._names]

    def _export_state(self) -> dict[str, Tensor]:
        return self._state_of(self.to_qtensor())

    def _state_of(self, q: QTensor) -> dict[str, Tensor]:
        """Of a tensor with the same spec."""
        return {"spec": text_tensor(self._spec), **self._planes_of(q)}

    def _import_state(self, state: dict[str, Tensor]) -> None:
        saved = as_spec(tensor_text(state["spec"]))
        if saved != self.spec:
            raise ValueError(f"the saved codes are {saved}, but this layer's are {self.spec}")
        self._adopt({name: state[name].to(self.device) for name in self._names})


def as_tensor(array: Any) -> Tensor:
    # NumPy's arrays may be read-only, which from_dlpack refuses. It makes any tensor a plain one.
    return torch.tensor(array) if isinstance(array, np.ndarray) else from_dlpack(array)
