"""The best codes that fpjit can find for a model's weights, given some of its inputs."""

import warnings
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from torch import nn

from .._casts import quantize
from .._feedback import Feedback
from .._progress import is_terminal, show_progress
from .._qtensor import QTensor
from .._spec import Spec, as_spec, with_key
from ._calibrated import CalibratedQuantize
from ._codes import of_planes, planes_of
from ._fused import shared_tensor_scale, siblings_of
from ._moments import each_feedback
from ._orientation import by_outputs
from ._probes import read_batches
from ._quantizer import FakeQuantize
from ._selection import Weight, counted
from ._threads import hosted


def searching(spec: Spec) -> Spec:
    """The same format, with its scales searched for, unless it asks for a rule of its own."""
    if spec.is_written or not spec.block or spec._compares_errors:
        return spec
    if "rule=minmax" in str(spec):
        return as_spec(str(spec).replace("rule=minmax", "rule=mse,zeros=yes"))
    if "rule=" in str(spec):
        return spec
    has_no_zeros = spec.is_integer and not spec.has_zeros
    return with_key(spec, "rule=mse,zeros=no" if has_no_zeros else "rule=mse")


def best_codes(
    weight: Weight, siblings: list[Weight], spec: Spec, feedback: Feedback | None, seed: int | None
) -> QTensor:
    """With a row for each output, and in the spec that was asked for."""
    rows = by_outputs(weight.tensor.detach(), weight.layer)
    parts = 1 if feedback is None else len(feedback._moments)
    x = rows.reshape(parts, -1, rows.shape[-1]) if parts > 1 else rows
    try:
        own = searching(spec)
        scale = shared_tensor_scale(siblings, own)
        q = quantize(hosted(x), own, tensor_scale=scale, feedback=feedback, seed=seed)
    except ValueError as error:
        raise ValueError(f"{weight.names[0]}: {error}") from None
    return of_planes(str(spec), tuple(rows.shape), planes_of(q))


def calibrate(
    model: nn.Module, encoders: dict[Weight, FakeQuantize], batches: Iterable[Any], quiet: bool
) -> dict[Weight, CalibratedQuantize]:
    given = read_batches(batches, "calibration")
    if not encoders:
        raise ValueError("calibration needs a spec for the weights, as in weights='nvfp4'")
    for weight, encoder in encoders.items():
        if encoder.scaling or encoder._clip is not None or encoder._estimator:
            raise ValueError(
                f"{weight.names[0]} cannot be calibrated: that takes a spec, with no scaling "
                "state, clip or gradient estimator"
            )
        if weight.tensor.is_meta:
            raise ValueError(f"{weight.names[0]} cannot be calibrated, since it has no values")
    made: dict[Weight, CalibratedQuantize] = {}
    siblings = siblings_of(encoders)
    unseen, shows_progress = [], is_terminal() and not quiet
    try:
        with closing(each_feedback(model, list(encoders), given)) as found:
            for weight, feedback in found:
                own = encoders[weight]
                codes = best_codes(weight, siblings[weight], own.spec, feedback, own.seed)
                made[weight] = CalibratedQuantize(codes, by_outputs(weight.tensor, weight.layer))
                if feedback is None and not weight.is_gathered:
                    unseen.append(weight)
                if shows_progress:
                    show_progress(f"calibrating: {len(made)} of {len(encoders)} tensors")
    finally:
        if shows_progress:
            show_progress("")
    if unseen and len(unseen) == sum(not weight.is_gathered for weight in encoders):
        raise ValueError("the calibration's batches reach no product of the weights to be rounded")
    warn_of_unseen(unseen)
    return made


def warn_of_unseen(unseen: list[Weight]) -> None:
    if unseen:
        warnings.warn(
            f"the calibration's batches reach no product of {counted(len(unseen), 'tensor')}, such "
            f"as {unseen[0].names[0]}: only the scales of those are searched",
            stacklevel=4,
        )
