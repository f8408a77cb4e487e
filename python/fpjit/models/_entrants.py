"""Which candidates go on from the screen, and their codes."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from torch import nn

from .._casts import quantize
from .._qtensor import QTensor
from .._spec import Spec, as_spec
from ..torch._calibration import best_codes, warn_of_unseen
from ..torch._codes import of_planes, planes_of, spec_of
from ..torch._fused import shared_tensor_scale, siblings_of
from ..torch._moments import each_feedback
from ..torch._orientation import by_outputs
from ..torch._selection import Weight
from ._results import Estimate, fits
from ._store import Store

PLAN, BASELINE = "plan", "nvfp4"
# With no budget, the best candidate under each of these goes on.
CEILINGS = (3.5, 4.25, 5.5, 6.5, 8.5)
RIVALS = 3


class Entrant(NamedTuple):
    name: str
    rows: list[int]  # For each layer, a candidate's index.
    is_calibrated: bool = True


def choose_entrants(
    screened: list[Estimate], named: list[str], budget: float, has_budget: bool, layers: int
) -> list[Entrant]:
    """Named ones are also rounded to nearest, since feedback does not always help."""

    def best(ceiling: float, count: int) -> list[str]:
        fitting = (each for each in screened if fits(each.bits_per_value, ceiling))
        return [each.name for each in sorted(fitting, key=lambda each: each.kl)[:count]]

    rows = {each.name: [row] * layers for row, each in enumerate(screened)}
    named = named or [BASELINE] * (BASELINE in rows)
    names = [*named, *best(budget, RIVALS)]
    for ceiling in (budget - 1, budget + 1) if has_budget else CEILINGS:
        names += best(ceiling, 1)
    able = {each.name for each in screened if takes_feedback(as_spec(each.spec))}
    calibrated = [Entrant(name, rows[name]) for name in dict.fromkeys(names) if name in able]
    named = list(dict.fromkeys([*named, *(name for name in names if name not in able)]))
    return calibrated + [Entrant(f"{name}, nearest", rows[name], False) for name in named]


def calibrate_all(
    model: nn.Module,
    wanted: dict[Weight, set[str]],
    batches: list[Any],
    store: Store,
    seed: int,
    hear: Callable[[float], None],
) -> None:
    """Stores each weight's codes in each of its specs. One factorization serves them all."""
    left = [weight for weight in wanted if f"done {weight.names[0]}" not in store]
    siblings = siblings_of(wanted)
    with closing(each_feedback(model, left, batches)) as steps:
        for done, (weight, feedback) in enumerate(steps, 1):
            for spec in map(as_spec, wanted[weight]):
                own = feedback if takes_feedback(spec) else None
                q = best_codes(weight, siblings[weight], spec, own, seed)
                store[f"{weight.names[0]} {spec}"] = spec_of(q), q.shape, planes_of(q)
            store[f"done {weight.names[0]}"] = feedback is not None or weight.is_gathered
            hear(1 - (len(left) - done) / len(wanted))
    warn_of_unseen([weight for weight in wanted if not store[f"done {weight.names[0]}"]])


def takes_feedback(spec: Spec) -> bool:
    own = [part for part in spec._parts.values() if part.block == (1, 1)]
    return not spec.is_written or (len(own) == 1 and own[0].table == (1, 1) and own[0].bits <= 12)


def codes_of(
    entrant: Entrant, weights: list[Weight], specs: list[str], store: Store, seed: int, fuses: bool
) -> dict[str, QTensor]:
    found, siblings = {}, siblings_of(weights)
    for weight, row in zip(weights, entrant.rows, strict=True):
        name, spec = weight.names[0], as_spec(specs[row])
        if entrant.is_calibrated:
            found[name] = of_planes(*store[f"{name} {spec}"])
        else:
            scale = shared_tensor_scale(siblings[weight], spec) if fuses else None
            rows = by_outputs(weight.tensor.detach(), weight.layer)
            found[name] = quantize(rows, spec, tensor_scale=scale, seed=seed)
    return found
