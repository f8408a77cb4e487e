"""Helpers for training in narrow formats."""

from __future__ import annotations

import threading
from ctypes import c_float, c_int
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _c, _checks
from ._arrays import ArrayLike
from ._casts import quantized_result, transposed_result
from ._group import Group
from ._launch import call, call_with_options, seed_pointer
from ._numpy import read_only
from ._operands import given_result, new_array, read
from ._qtensor import QTensor
from ._spec import F32, Spec, SpecLike, as_spec


class ScalingState:
    """Delayed scaling: one power-of-two scale for a tensor, from its recent largest magnitudes.

    With a process group of torch.distributed, each maximum is the largest in the group, and so all
    its members must make the same casts in the same order.
    """

    def __init__(
        self,
        spec: SpecLike,
        *,
        window: int = 1,
        margin: int = 0,
        in_time: bool = True,
        group: Any = None,
    ) -> None:
        options = _c.ScalingOptions(
            window=_checks.integer(window, "window", 1),
            margin=_checks.integer(margin, "margin", -_checks.LARGEST_INT),
            never_in_time=not in_time,
        )
        handle = _c.Owned(_c.scaling_free, _c.scaling_create, as_spec(spec)._handle, options)
        self._adopt(handle, group)

    def _adopt(self, handle: _c.Owned, group: Any) -> None:
        self._group = None if group is None else Group(group)
        # C takes one thread at a time, and runs without the GIL.
        self._handle, self._lock = handle, threading.Lock()
        self._spec = as_spec(_c.spec_text(self._describe().spec).decode())

    def __repr__(self) -> str:
        settings = f"window={self.window}, margin={self.margin}, count={self.count}"
        return f"<fpjit.ScalingState {self.spec}, {settings}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._group:
            raise TypeError(
                "a state with a process group cannot be pickled: keep the text from save(), or "
                "its model's state_dict"
            )
        return ScalingState.restore, (self.save(),)

    def __copy__(self) -> ScalingState:
        return ScalingState.restore(self.save(), group=self.group)

    def __deepcopy__(self, memo: dict[int, Any]) -> ScalingState:
        return self.__copy__()

    def save(self) -> str:
        """Text from which restore() makes the same state, on any machine. It omits the group."""
        with self._lock:
            return _c.new_text(_c.scaling_save, self._handle)

    @staticmethod
    def restore(text: str, *, group: Any = None) -> ScalingState:
        saved, state = _checks.text(text, "the saved state"), object.__new__(ScalingState)
        state._adopt(_c.Owned(_c.scaling_free, _c.scaling_restore, saved, len(saved)), group)
        return state

    def quantize(
        self,
        x: ArrayLike | QTensor,
        *,
        seed: int | None = None,
        out: QTensor | None = None,
        with_transpose: bool = False,
    ) -> Any:
        """Updates the scale, casts x with it, and records x's largest magnitude.

        Returns a QTensor, or with_transpose, a tuple of that and the cast of x's transpose.
        """
        source = read(x, "x")
        q = quantized_result(source, self._spec, (), out)
        turned = transposed_result(source, self._spec, True) if with_transpose else None
        transpose = turned.operand if turned else None
        with self._lock:
            if self._group:
                self._group.quantize(self._handle, source, q.operand, seed, transpose)
            else:
                arguments = self._handle, source, q.operand
                call_with_options(_c.scaling_quantize, *arguments, seed=seed, transpose=transpose)
        return (q.finish(), turned.finish()) if turned else q.finish()

    @property
    def spec(self) -> Spec:
        """Of what it casts to, with block=tensor."""
        return self._spec

    @property
    def group(self) -> Any:
        """The process group, or None."""
        return self._group.members if self._group else None

    @property
    def window(self) -> int:
        return int(self._describe().window)

    @property
    def margin(self) -> int:
        return int(self._describe().margin)

    @property
    def count(self) -> int:
        """Of all its casts."""
        return int(self._describe().count)

    @property
    def warming_up(self) -> bool:
        return bool(self._describe().is_warming_up)

    @property
    def in_time(self) -> bool:
        """Whether the next cast uses its own input's maximum. Assign False to rule that out."""
        return bool(self._describe().is_in_time)

    @in_time.setter
    def in_time(self, allows: bool) -> None:
        with self._lock:
            _c.scaling_allow_in_time(self._handle, bool(allows))

    @property
    def scale(self) -> float:
        """What the last cast multiplied by. Like scale_inv and amax, it waits for a GPU."""
        return self._read()[0]

    @property
    def scale_inv(self) -> float:
        return self._read()[1]

    @property
    def amax(self) -> NDArray[np.float32]:
        """The window's maxima: the newest first, with 0 for one that is missing or not finite."""
        return read_only(self._read()[2])

    def _describe(self) -> _c.ScalingInfo:
        info = _c.ScalingInfo()
        with self._lock:
            _c.scaling_describe(self._handle, info)
        return info

    def _read(self) -> tuple[float, float, NDArray[np.float32]]:
        scale, inverse, maxima = c_float(), c_float(), np.empty(self.window, np.float32)
        with self._lock:
            _c.scaling_read(self._handle, scale, inverse, np.ctypeslib.as_ctypes(maxima))
        return scale.value, inverse.value, maxima


def best_log2_scale(x: ArrayLike | QTensor, spec: SpecLike, *, seed: int | None = None) -> int:
    """The n from -31 to 31 for which x * 2**n loses least in an unscaled spec."""
    best, options = c_int(), _c.CastOptions(seed=seed_pointer(seed))
    call(_c.best_log2_scale, read(x, "x"), as_spec(spec)._handle, options=options, results=[best])
    return best.value


def dge(
    x: ArrayLike | QTensor, spec: SpecLike, *, k: float = 5, limit: float = 3, out: Any = None
) -> Any:
    """The differentiable gradient estimator of an unscaled spec, in the dtype of `out` or of x.

    For integers or a QTensor it is f32.
    """
    options = _c.DgeOptions(k=_checks.positive(k, "k"), limit=_checks.positive(limit, "limit"))
    source = read(x, "x")
    if out is None:
        own = source.layout.spec
        own = F32 if isinstance(x, QTensor) or own.is_integer else own
        result = new_array(source.layout.place, own, source.shape)
    else:
        result = given_result(out, None, source.shape)
    call(_c.dge, source, as_spec(spec)._handle, result.operand, options=options)
    return result.finish()
