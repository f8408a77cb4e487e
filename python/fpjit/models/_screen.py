"""The screen: an estimate of each candidate's KL in each layer, from some rows of each."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _c
from .._casts import simulate
from .._context import get_num_threads
from .._fitting import fit_table
from .._layout import packed_blueprint
from .._numpy import NUMPY
from .._spec import Spec, as_spec
from ..torch._calibration import searching
from ..torch._orientation import by_outputs, shape_by_outputs
from ..torch._selection import Weight

SAMPLED_VALUES, FITTED_VALUES, FEWEST_ROWS, LONGEST_ROTATION = 1 << 16, 1 << 21, 32, 64
BYTE_SCALES = "scale=e4m3,tensor_scale=yes"
COMMON = (
    *("nvfp4", "mxfp4", "mxfp6", "mxfp8", "nf4", "e4m3:block=row", "int8:block=row"),
    *(f"{name}:block=32,{BYTE_SCALES}" for name in ("e2m1", "e2m2", "e2m3")),
    *(f"int{bits}:block=32,scale=f16" for bits in (3, 4, 5, 6, 8)),
    *(f"uint{bits}:block=64,scale=f16,rule=minmax" for bits in (2, 3, 4, 5)),
)
# These are also tried under a rotation.
INTEGERS = tuple(f"int{bits}:block=32,{BYTE_SCALES}" for bits in (3, 4, 5, 6, 7))
TABLES = tuple((bits, block) for bits in (2, 3, 4, 5) for block in (16, 32))


class Sample(NamedTuple):
    """`costs` are for each rotation, and weigh these rows' errors into the whole layer's KL."""

    rows: NDArray[np.float32]
    costs: dict[int, NDArray[np.float32]]
    shape: tuple[int, ...]


def take_sample(weight: Weight, gradients: Tensor, costs: dict[int, Tensor]) -> Sample:
    rows = by_outputs(weight.tensor.detach(), weight.layer)
    parts = rows.reshape(len(gradients), -1, rows.shape[-1])
    flat = parts.flatten(0, 1)
    wanted = max(SAMPLED_VALUES // flat.shape[1], FEWEST_ROWS)
    some = flat[:: math.ceil(len(flat) / wanted)].float().cpu().contiguous()
    # Rows count by their gradients and their sizes, and the sample gives only the relative error.
    sizes = torch.linalg.vector_norm(parts, dim=-1, dtype=torch.float32).square().cpu()
    shares = (gradients * sizes).sum(1) / (2 * some.square().sum().clamp(min=1e-30))
    weighted = {run: (shares @ own).numpy() for run, own in costs.items()}
    return Sample(some.numpy(), weighted, shape_by_outputs(weight.tensor.shape, weight.layer))


def take_samples(
    weights: list[Weight], gradients: dict[str, Tensor], costs: dict[str, dict[int, Tensor]]
) -> dict[str, Sample]:
    """A weight that entered no product is taken to matter as much as the average one."""
    found = {
        name: take_sample(weight, gradients[name], costs[name])
        for weight in weights
        if (name := weight.names[0]) in costs and name in gradients
    }
    if not found:
        raise ValueError("the logits depend on none of the weights to be rounded")
    usual = np.mean([(np.square(s.rows) @ s.costs[1]).sum() for s in found.values()])
    rotations = {run for own in costs.values() for run in own}
    for weight in weights:
        if weight.names[0] not in found:
            *_, width = shape = shape_by_outputs(weight.tensor.shape, weight.layer)
            size = weight.tensor.detach().float().square().sum().clamp(min=1e-30).cpu()
            even = (2 * float(usual) / size).expand(1, math.prod(shape[:-1]))
            ones = {run: torch.ones(1, width) for run in rotations if width % run == 0}
            found[weight.names[0]] = take_sample(weight, even, ones)
    return {weight.names[0]: found[weight.names[0]] for weight in weights}


def common_rotation(weights: Iterable[Weight]) -> int:
    widths = (shape_by_outputs(weight.tensor.shape, weight.layer)[-1] for weight in weights)
    run = math.gcd(LONGEST_ROTATION, *widths)
    return run if run >= 16 else 1


def fit_to(samples: dict[str, Sample], like: Spec) -> Spec:
    step = math.ceil(sum(sample.rows.size for sample in samples.values()) / FITTED_VALUES)
    rows = {name: sample.rows[::step] for name, sample in samples.items()}
    run = like._info.rotate_columns
    return fit_table(rows, like, importance={n: s.costs[run] for n, s in samples.items()})


def in_parallel(work: Callable[[Any], Any], items: list[Any], hear: Callable[[float], None]) -> Any:
    """Much of the time goes to compiling, which takes one thread."""
    results = []
    with ThreadPoolExecutor(get_num_threads()) as pool:
        for result in pool.map(work, items):
            results.append(result)
            hear(len(results) / len(items))
    return results


def usual_candidates(
    samples: dict[str, Sample], rotation: int, hear: Callable[[float], None]
) -> dict[str, str]:
    """The spec of each, by its name."""
    shipped = takewhile(bool, (_c.format_name(index, None) for index in count()))
    turns = ("", f",rotate={rotation}") if rotation > 1 else ("",)
    names = [*COMMON, *(name.decode() for name in shipped)]
    names += [name + turn for name in INTEGERS for turn in turns]
    keys = [
        (bits, f"block={block},{BYTE_SCALES}{turn}") for bits, block in TABLES for turn in turns
    ]
    likes = [as_spec(f"int{bits}:{own},rule=mse") for bits, own in keys]
    tables = in_parallel(lambda like: fit_to(samples, like), likes, hear)
    fitted = {f"fitted{b}:{own}": str(table) for (b, own), table in zip(keys, tables, strict=True)}
    return {name: name for name in names} | fitted


def stored_bits(shape: tuple[int, ...], spec: Spec) -> int:
    return 8 * sum(plane.bytes for plane in packed_blueprint(NUMPY, spec, shape, ()).layout.planes)


def estimate(sample: Sample, spec: Spec, seed: int) -> float:
    costs, encoder = sample.costs[spec._info.rotate_columns], searching(spec)
    # A rotation down the columns needs whole runs, so rows repeat to fill the last.
    height = len(sample.rows) + -len(sample.rows) % spec._info.rotate_rows
    rows = np.resize(sample.rows, (height, len(costs)))
    importance = costs if encoder._compares_errors else None
    errors = (simulate(rows, encoder, importance=importance, seed=seed) - rows)[: len(sample.rows)]
    found = float(np.square(errors).sum(0) @ costs)
    return found if math.isfinite(found) else math.inf


def screen(
    samples: dict[str, Sample], specs: list[str], seed: int, hear: Callable[[float], None]
) -> tuple[Tensor, Tensor]:
    """The KL and the stored bits of each spec in each layer."""

    def column(text: str) -> list[tuple[float, int]]:
        spec = as_spec(text)
        return [(estimate(s, spec, seed), stored_bits(s.shape, spec)) for s in samples.values()]

    table = torch.tensor(in_parallel(column, specs, hear), dtype=torch.float64)
    return table[..., 0].clone(), table[..., 1].clone()
