"""The gradient estimator, at the values that a scaled spec rounds."""

import torch
from torch import Tensor

from .. import _checks
from .._casts import quantize
from .._spec import WHOLE_BLOCKS, Spec, as_spec
from .._training import dge
from ._arguments import seed_value
from ._threads import hosted


def estimator_settings(gradient: str, k: float, limit: float) -> list[float]:
    """As the ops take them: k and the limit, or nothing for the straight-through gradient."""
    if gradient not in ("ste", "dge"):
        raise ValueError(f"gradient must be 'ste' or 'dge', not {gradient!r}")
    return [] if gradient == "ste" else [_checks.real(k, "k"), _checks.real(limit, "limit")]


def check_estimator(spec: Spec, k: float, limit: float) -> None:
    _checks.positive(k, "k")
    _checks.positive(limit, "limit")
    if spec.is_written:
        raise ValueError(f"gradient='dge' needs one fixed grid, which {spec.name} does not have")
    if spec.has_zeros or spec._info.rotate_rows * spec._info.rotate_columns > 1:
        raise ValueError(f"gradient='dge' needs a spec with no zero points or rotation, not {spec}")


def quotient_spec(spec: Spec) -> Spec:
    """With the same scales, its codes are x / scale before any rounding."""
    assert spec.block
    block = WHOLE_BLOCKS.get(spec.block) or "x".join(map(str, spec.block))
    return as_spec(f"f32:block={block},scale=({spec.scale})")


@torch.library.custom_op("fpjit::rounding_slope", mutates_args=())
def rounding_slope(
    x: Tensor, spec: str, seed: Tensor | None, scale: Tensor | None, k: float, limit: float
) -> Tensor:
    """The scale is the one that a scaling state chose. Without it, the spec chooses."""
    slope = x.new_empty(x.shape)
    if not x.numel():
        return slope
    parsed, rounded = as_spec(spec), hosted(x)
    if parsed.block:
        scales, tensor_scale = scale, None
        if scale is None:
            q = quantize(rounded, parsed, seed=seed_value(seed))
            scales, tensor_scale = q.scales, q.tensor_scale
        quotients = quantize(
            rounded, quotient_spec(parsed), scales=scales, tensor_scale=tensor_scale
        )
        rounded = hosted(quotients.codes.view(torch.float32))
    dge(rounded, parsed.element, k=k, limit=limit, out=slope.view(rounded._operand.shape))
    return slope


@rounding_slope.register_fake
def _(
    x: Tensor, spec: str, seed: Tensor | None, scale: Tensor | None, k: float, limit: float
) -> Tensor:
    return x.new_empty(x.shape)
