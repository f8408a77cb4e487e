"""The rounding of a weight whose codes were calibrated."""

from typing import Any

import torch
from torch import Tensor

from .._qtensor import QTensor
from ._arguments import refuse_export, tensor_text, text_tensor
from ._codes import Codes, Form, of_planes, parse_form, planes_of, spec_of
from ._packed_ops import packed_values
from ._quantizer import FakeQuantize

STALE = "a weight has changed since its calibration: convert the model again"


def fingerprint(x: Tensor) -> Tensor:
    """It survives a move, a copy and a wider dtype."""
    return x.detach().float().contiguous().view(torch.int32).sum(dtype=torch.int64)


class CalibratedQuantize(FakeQuantize):
    """It holds the codes, since no rule could find them again from the weight alone.

    The weight stays as it was, and gets the gradient straight through.
    """

    _holds_codes = True
    _data: Tensor
    _fingerprint: Tensor

    def __init__(self, codes: QTensor, weight: Tensor) -> None:
        super().__init__(spec_of(codes), seed=0)
        self._handle = None
        self._hold(Form(self._spec, codes.shape, False, []), planes_of(codes), fingerprint(weight))

    def _hold(self, form: Form, planes: dict[str, Tensor], mark: Tensor) -> None:
        held = Codes.of(form, planes)
        self._form = held.form.text()
        self.register_buffer("_data", held.data, persistent=False)
        self.register_buffer("_fingerprint", mark, persistent=False)

    def _planes(self) -> dict[str, Tensor]:
        return Codes(self._data, parse_form(self._form)).planes()

    def _check(self, x: Tensor) -> None:
        is_same = fingerprint(x) == self._fingerprint
        if torch.compiler.is_compiling():
            torch._assert_async(is_same, STALE)
        elif not is_same:
            raise ValueError(STALE)

    def _round(self, x: Tensor) -> Tensor:
        refuse_export("calibrated weights")
        self._check(x)
        values: Tensor = packed_values(self._data, self._form, x.dtype)
        return values + (x - x.detach()) if x.requires_grad and torch.is_grad_enabled() else values

    def _encode(self, x: Tensor) -> QTensor:
        self._check(x)
        return of_planes(self._spec, parse_form(self._form).shape, self._planes())

    def _record(self) -> dict[str, Any]:
        raise ValueError(
            "a model with packed weights can be saved once its calibrated ones are too"
        )

    def _export_state(self) -> dict[str, Tensor]:
        return {"spec": text_tensor(self._spec), "fingerprint": self._fingerprint} | self._planes()

    def _import_state(self, state: dict[str, Tensor]) -> None:
        own = {name: x.to(self._data.device, copy=True) for name, x in state.items()}
        if (saved := tensor_text(own.pop("spec"))) != self._spec:
            raise ValueError(f"the saved codes are for {saved}, not {self._spec}")
        mark = own.pop("fingerprint")
        self._hold(parse_form(self._form), own, mark)
