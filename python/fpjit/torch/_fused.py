"""Tensor scales that let a server fuse layers such as q, k and v into one."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from .._casts import quantize
from .._spec import Spec
from ._orientation import shape_by_outputs
from ._selection import Weight


def siblings_of(weights: Iterable[Weight]) -> dict[Weight, list[Weight]]:
    """Layers of one module with as many inputs may read the same ones."""
    groups: dict[tuple[str, int], list[Weight]] = defaultdict(list)
    for weight in weights:
        width = shape_by_outputs(weight.tensor.shape, weight.layer)[-1]
        parent = weight.names[0].removesuffix(".weight").rpartition(".")[0]
        groups[parent or weight.names[0], width].append(weight)
    return {weight: group for group in groups.values() for weight in group}


def shared_tensor_scale(siblings: list[Weight], spec: Spec) -> float | None:
    """A power of two, so that a layout which divides by its reciprocal has the same values."""
    is_rotated = spec._info.rotate_rows * spec._info.rotate_columns > 1
    if "tensor_scale=yes" not in str(spec) or spec.is_written or is_rotated:
        return None
    tops = [weight.tensor.detach().abs().nan_to_num(0, 0).max() for weight in siblings]
    largest = np.full((1, 1), float(max(tops)), np.float32)
    own = quantize(largest, spec, seed=0).tensor_scale.item()
    return math.ldexp(1, math.ceil(math.log2(own)))
