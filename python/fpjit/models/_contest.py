"""The steps of a ranking. Each is stored as it ends."""

import math
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._files import check_layout
from .._progress import is_terminal, show_progress
from .._qtensor import QTensor
from .._spec import Spec, as_spec
from ..torch._fused import siblings_of
from ..torch._selection import Weight
from . import _judge, _screen, _text
from ._entrants import PLAN, Entrant, calibrate_all, choose_entrants, codes_of
from ._judge import Setting
from ._plan import choose_plan
from ._results import Estimate, Finalist, Findings, Layer, fits
from ._sensitivity import input_costs, squared_gradients
from ._store import Store

USUAL_BUDGET = 4.5
# The screen needs only this share of the calibration's batches.
SCREENED_SHARE = 1 / 4
# What servers have the fastest kernels for.
LAYOUT_CANDIDATES = {
    spec: spec
    for block in (32, 64, 128)
    for spec in (f"int4:block={block},scale=bf16", f"uint4:block={block},scale=bf16,zeros=yes")
}


def check_held(layout: str | None, spec: Spec, weights: list[Weight]) -> None:
    for shape in {weight.tensor.shape for weight in weights} if layout else ():
        check_layout(str(layout), spec, shape)


@dataclass
class Contest:
    model: Any
    weights: list[Weight]
    named: dict[str, str]  # The user's own specs, by their names.
    only: bool
    budget: float | None
    setting: Setting
    store: Store
    quiet: bool
    layout: str | None  # Another tool's, which must hold the winner.

    def stage(self, title: str) -> Callable[[float], None]:
        """A terminal gets one line that changes, and a log a line for each stage."""
        if not self.quiet and not is_terminal():
            print(f"rank: {title}", file=sys.stderr, flush=True)

        def hear(share: float) -> None:
            if not self.quiet and is_terminal():
                show_progress(f"rank: {title}: {share:.0%}")

        hear(0)
        return hear

    def step(self, title: str, work: Callable[..., Any], *given: Any) -> Any:
        return self.store.step(title, lambda: work(*given, self.stage(title)))

    def sample_text(self) -> tuple[Tensor, Tensor]:
        count = _text.CALIBRATION_WINDOWS + _text.JUDGING_WINDOWS
        given = self.model, count, self.setting.seed
        windows = self.step("sampling text from the model", _text.sample_windows, *given)
        return windows[_text.JUDGING_WINDOWS :], windows[: _text.JUDGING_WINDOWS]

    def is_held(self, spec: str) -> bool:
        try:
            check_held(self.layout, as_spec(spec), self.weights)
        except ValueError:
            return False
        return True

    def screen(self, batches: list[Any]) -> tuple[list[Estimate], Tensor, Tensor]:
        batches, seed = batches[: math.ceil(len(batches) * SCREENED_SHARE)], self.setting.seed
        rotation = 1 if self.only or self.layout else _screen.common_rotation(self.weights)
        runs = {1, rotation, *(as_spec(spec)._info.rotate_columns for spec in self.named.values())}
        given = self.model, self.weights, batches
        gradients = self.step("measuring each layer's sensitivity", squared_gradients, *given, seed)
        costs = self.step("measuring each layer's inputs", input_costs, *given, runs)
        samples = _screen.take_samples(self.weights, gradients, costs)
        specs = dict(self.named)
        if not self.only:
            usual = self.step("fitting tables", _screen.usual_candidates, samples, rotation)
            usual = usual | LAYOUT_CANDIDATES if self.layout else usual
            usual = {name: own for name, own in usual.items() if self.is_held(own)}
            taken = {as_spec(spec) for spec in specs.values()}
            specs = {name: own for name, own in usual.items() if as_spec(own) not in taken} | specs
        title = f"screening {len(specs)} candidates"
        kls, bits = self.step(title, _screen.screen, samples, list(specs.values()), seed)
        totals = zip(
            specs.items(), (bits.sum(1) / self.values).tolist(), kls.sum(1).tolist(), strict=True
        )
        return (
            [Estimate(name, str(as_spec(own)), *rest) for (name, own), *rest in totals],
            kls,
            bits,
        )

    @property
    def values(self) -> int:
        return sum(weight.tensor.numel() for weight in self.weights)

    def enter(self, screened: list[Estimate], kls: Tensor, bits: Tensor) -> list[Entrant]:
        budget, fewest = self.budget, min(each.bits_per_value for each in screened)
        if budget is not None and not fits(fewest, budget):
            raise ValueError(f"no candidate fits {budget:g} bits: the smallest has {fewest:.3f}")
        entrants = choose_entrants(
            screened,
            list(self.named),
            budget or USUAL_BUDGET,
            budget is not None,
            len(self.weights),
        )
        rows = [] if budget is None else self.plan(kls, bits, (budget + 0.00049) * self.values)
        return [*entrants, Entrant(PLAN, rows)] if len(set(rows)) > 1 else entrants

    def plan(self, kls: Tensor, bits: Tensor, most_bits: float) -> list[int]:
        """Layers that a server fuses need one spec."""
        siblings = siblings_of(self.weights)
        firsts = [self.weights.index(siblings[w][0] if self.layout else w) for w in self.weights]
        groups = torch.unique(torch.tensor(firsts), return_inverse=True)[1]
        sums = (x.new_zeros(len(x), len({*firsts})).index_add(1, groups, x) for x in (kls, bits))
        rows = choose_plan(next(sums), next(sums), most_bits)
        return [rows[group] for group in groups]

    def codes(self, entrant: Entrant, screened: list[Estimate]) -> dict[str, QTensor]:
        specs = [each.spec for each in screened]
        return codes_of(
            entrant, self.weights, specs, self.store, self.setting.seed, bool(self.layout)
        )

    def judge(
        self,
        entrants: list[Entrant],
        screened: list[Estimate],
        batches: list[Any],
        executor: Executor | None,
    ) -> None:
        """Stores each one's scores and speed."""
        left = [each for each in entrants if f"scores {each.name}" not in self.store]
        hear, jobs = self.stage(f"measuring {len(entrants)} finalists"), list[Future[Tensor]]()
        originals = _judge.predictions(self.model, batches) if left and not executor else None
        try:
            for entrant in left if executor else ():
                given = self.model, self.codes(entrant, screened), batches, self.setting
                jobs.append(executor.submit(_judge.score, *given))  # type: ignore[union-attr]
            for index, entrant in enumerate(left):
                self.store[f"scores {entrant.name}"] = (
                    jobs[index].result()
                    if jobs
                    else _judge.score(
                        self.model, self.codes(entrant, screened), batches, self.setting, originals
                    )
                )
                hear(1 - (len(left) - index - 1) / len(entrants))
        finally:
            for job in jobs:
                job.cancel()
        hear = self.stage("timing them")
        for done, entrant in enumerate(entrants, 1):
            if f"speed {entrant.name}" not in self.store:
                twin = _judge.packed_twin(self.model, self.codes(entrant, screened), self.setting)
                speed = _judge.relative_speed(self.model, twin, batches[0], self.setting)
                self.store[f"speed {entrant.name}"] = speed
            hear(done / len(entrants))

    def finalists(
        self, entrants: list[Entrant], screened: list[Estimate], kls: Tensor, bits: Tensor
    ) -> list[Finalist]:
        scores = {each.name: self.store[f"scores {each.name}"] for each in entrants}
        found = []
        for name, rows, is_calibrated in entrants:
            own, chosen = scores[name], torch.tensor([rows])
            kl, error = _judge.mean_and_error(own[:, _judge.KL], own[:, _judge.TOKENS])
            found.append(
                Finalist(
                    name=name,
                    spec=screened[rows[0]].spec if len(set(rows)) == 1 else None,
                    is_calibrated=is_calibrated,
                    bits_per_value=float(bits.gather(0, chosen).sum()) / self.values,
                    kl=kl,
                    kl_error=error,
                    agreement=float(own[:, _judge.AGREED].sum() / own[:, _judge.TOKENS].sum()),
                    perplexity=_judge.perplexity(own, _judge.SURPRISE),
                    speed=self.store[f"speed {name}"],
                    estimated_kl=float(kls.gather(0, chosen).sum()) if is_calibrated else None,
                    ties=[
                        n for n, other in scores.items() if n != name and _judge.is_tie(own, other)
                    ],
                )
            )
        return sorted(found, key=lambda each: (round(each.bits_per_value, 3), each.kl))

    def run(
        self, calibration: list[Any], judging: list[Any], executor: Executor | None, *words: str
    ) -> tuple[Findings, dict[str, QTensor]]:
        screened, kls, bits = self.screen(calibration)
        entrants = self.enter(screened, kls, bits)
        wanted = {
            weight: {screened[each.rows[layer]].spec for each in entrants if each.is_calibrated}
            for layer, weight in enumerate(self.weights)
        }
        hear = self.stage(f"calibrating {sum(e.is_calibrated for e in entrants)} finalists")
        calibrate_all(self.model, wanted, calibration, self.store, self.setting.seed, hear)
        self.judge(entrants, screened, judging, executor)

        finalists = self.finalists(entrants, screened, kls, bits)
        # With no budget of the user's, specs that are all wider still have a winner.
        budget = self.budget or max(USUAL_BUDGET, round(finalists[0].bits_per_value, 3))
        fitting = sorted(
            (e for e in finalists if fits(e.bits_per_value, budget)), key=lambda e: e.kl
        )
        rows = {each.name: each.rows for each in entrants}
        single, plan = rows[next(each.name for each in fitting if each.spec)][0], rows.get(PLAN)
        layers = [
            Layer(
                weight.names[0],
                size := weight.tensor.numel(),
                float(kls[single, layer]),
                screened[plan[layer]].spec if plan else None,
                float(bits[plan[layer], layer]) / size if plan else None,
            )
            for layer, weight in enumerate(self.weights)
        ]
        own = _judge.perplexity(self.store[f"scores {entrants[0].name}"], _judge.OWN_SURPRISE)
        model, source = words
        findings = Findings(
            model, source, budget, own, finalists, fitting[0], screened, layers, *self.setting[:2]
        )
        return findings, self.codes(
            next(e for e in entrants if e.name == fitting[0].name), screened
        )
