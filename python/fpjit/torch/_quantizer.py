"""Fake quantization: values are rounded to a spec, and stay in their own dtype."""

import copy
import hashlib
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _checks
from .._casts import quantize
from .._qtensor import QTensor
from .._spec import Spec, SpecLike, as_spec
from .._training import ScalingState
from ._arguments import (
    check_floats,
    refuse_export,
    seed_tensor,
    spec_text,
    tensor_text,
    text_tensor,
)
from ._estimator import check_estimator, estimator_settings
from ._history import PEEK, RECORD, REPEATABLE, History, new_handle, take_seed
from ._ops import round_gradient, round_trip, scaled_round_trip, with_estimated_tangent
from ._outliers import check_clipping, clip_outliers
from ._saving import SavedModule
from ._tangents import with_tangent

# A spec, a ScalingState, a FakeQuantize, or None to round nothing.
Rounding: TypeAlias = Any


def fake_quantize(
    x: Tensor,
    spec: SpecLike,
    *,
    gradient: str = "ste",
    k: float = 5,
    limit: float = 3,
    seed: int | Tensor | None = None,
) -> Tensor:
    """fpjit.simulate, with a gradient: "ste" passes it on, and "dge" multiplies it by fpjit.dge."""
    check_floats(x, "x")
    estimator = estimator_settings(gradient, k, limit)
    arguments = x, spec_text(spec), None if seed is None else seed_tensor(seed), estimator
    return with_estimated_tangent(round_trip(*arguments), *arguments)


class FakeQuantize(SavedModule):
    """fake_quantize with a seed that advances at each call, and perhaps with delayed scaling.

    `spec` may be a ScalingState. `clip` is a quantile: what lies beyond it is added back unrounded.
    The first seed comes from PyTorch's generator, unless one is given.
    """

    _holds_codes = False

    def __init__(
        self,
        spec: SpecLike | ScalingState,
        *,
        gradient: str = "ste",
        k: float = 5,
        limit: float = 3,
        clip: float | None = None,
        clip_over: str = "tensor",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        state = spec if isinstance(spec, ScalingState) else None
        parsed = state.spec if state else as_spec(spec)
        self._spec, self._estimator = str(parsed), estimator_settings(gradient, k, limit)
        if self._estimator:
            check_estimator(parsed, k, limit)
        check_clipping(1 if clip is None else clip, clip_over)
        self._clip, self._clip_over = None if clip is None else float(clip), clip_over
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu")) if parsed.is_stochastic else 0
        self._history = History(_checks.seed(seed), state)
        self._is_delayed = state is not None
        self._handle = new_handle(self._history) if parsed.is_stochastic or state else None

    @property
    def spec(self) -> Spec:
        return as_spec(self._spec)

    @property
    def seed(self) -> int | None:
        """That of the next call. None unless the spec is stochastic."""
        return self._history.seed if self.spec.is_stochastic else None

    @property
    def scaling(self) -> ScalingState | None:
        """The state of delayed scaling, if there is one. Loading a state_dict replaces it."""
        return self._history.scaling

    def extra_repr(self) -> str:
        settings = [repr(self.scaling or self._spec)]
        if self._estimator:
            settings.append("gradient='dge', k={:g}, limit={:g}".format(*self._estimator))
        if self._clip is not None:
            settings.append(f"clip={self._clip}, clip_over={self._clip_over!r}")
        return ", ".join(settings)

    def forward(self, x: Tensor) -> Tensor:
        check_floats(x, "x")
        if self._clip is None:
            return self._round(x)
        clipped, residual = clip_outliers(x, self._clip, over=self._clip_over)
        return self._round(clipped) + residual

    def _round(self, x: Tensor) -> Tensor:
        arguments = x, self._spec, self._take_seed(), self._estimator
        if not self._is_delayed:
            return with_estimated_tangent(round_trip(*arguments), *arguments)
        mode = REPEATABLE if self.training else PEEK
        rounded, scale = scaled_round_trip(*arguments, self._handle, mode)
        return with_estimated_tangent(rounded, *arguments, scale)

    def _round_gradient(self, y: Tensor) -> Tensor:
        handle, mode = self._handle if self._is_delayed else None, RECORD if self.training else PEEK
        same: Tensor = round_gradient(y, self._spec, self._take_seed(), handle, mode)
        return with_tangent(same, y, torch.clone)

    def _take_seed(self) -> Tensor | None:
        if self._handle is None:
            return None
        refuse_export("a seed that advances or a scaling state")
        seed: Tensor = take_seed(self._handle, torch.is_grad_enabled())
        return seed

    def _encode(self, x: Tensor) -> QTensor:
        """The codes of what the next call would give in evaluation mode."""
        if self._clip is not None:
            raise ValueError("weights that are clipped cannot be packed: a residual has no codes")
        if not self.scaling:
            return quantize(x, self._spec, seed=self.seed)
        q: QTensor = ScalingState.restore(self.scaling.save()).quantize(x, seed=self.seed)
        return q

    def _copy_for(self, name: str) -> "FakeQuantize":
        """A copy with a state of its own, whose draws depend on the name."""
        made = copy.deepcopy(self)
        if self.seed is not None:
            digest = hashlib.blake2b(f"{self.seed} {name}".encode(), digest_size=8).digest()
            made._history.seed = int.from_bytes(digest, "little")
        return made

    def _record(self) -> dict[str, Any]:
        """Its settings and its state, for JSON."""
        record: dict[str, Any] = {"spec": self._spec, "seed": self.seed}
        if self._estimator:
            record |= {"gradient": "dge", "k": self._estimator[0], "limit": self._estimator[1]}
        if self._clip is not None:
            record |= {"clip": self._clip, "clip_over": self._clip_over}
        return {**record, "scaling": self.scaling.save()} if self.scaling else record

    @staticmethod
    def _restore(record: dict[str, Any]) -> "FakeQuantize":
        options = dict(record)
        if "scaling" in options:
            options["spec"] = ScalingState.restore(options.pop("scaling"))
        return FakeQuantize(**options)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        history = self._history.seed, self._history.scaling
        return {**state, "_history": history, "_handle": self._handle is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        history = History(*state["_history"])
        handle = new_handle(history) if state["_handle"] else None
        state = {**state, "_history": history, "_handle": handle}
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _export_state(self) -> dict[str, Tensor]:
        state = {} if self.seed is None else {"seed": seed_tensor(self.seed)}
        if self.scaling:
            state["scaling"] = text_tensor(self.scaling.save())
        return state

    def _import_state(self, state: dict[str, Tensor]) -> None:
        history = self._history
        if history.scaling:
            saved = ScalingState.restore(tensor_text(state["scaling"]), group=history.scaling.group)
            if saved.spec != self.spec:
                raise ValueError(f"the saved scaling state is for {saved.spec}, not {self.spec}")
            history.scaling = saved
            history.scales_by_seed.clear()
        if "seed" in state:
            history.seed = int(seed_tensor(state["seed"])) % 2**64


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_rowwise(spec: str) -> bool:
    return as_spec(spec)._rounded_rows == 1


def rounds_rows_alone(quantizer: FakeQuantize) -> bool:
    """Whether some rows round by themselves as they would in their tensor."""
    is_plain = quantizer._handle is None and quantizer._clip is None and not quantizer._holds_codes
    return is_plain and is_rowwise(quantizer._spec)


def as_quantizer(rounding: Rounding) -> FakeQuantize | None:
    if rounding is None or isinstance(rounding, FakeQuantize):
        return rounding
    return FakeQuantize(rounding)
