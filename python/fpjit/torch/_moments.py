"""The second moments of each weight's inputs, a layer at a time, from one run of any model.

Each batch runs in a thread of its own, and only one runs at a time. A run waits at each weight that
is not yet done. When all runs wait, the first such weight has seen all its inputs.
"""

import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn

from .._feedback import Feedback
from ._probes import Product, probed_twin, real_rows, run_batch, times, token_mask
from ._selection import Weight

# The product for a triangle is cut into panels of about so many columns. Small batches are joined.
PANEL, TOKENS_AT_ONCE = 192, 2048
DAMPING = 1e-4
# OpenMP gives each run a team of its own, and a process may have only so many threads.
MOST_THREADS = 2048


class Abandoned(BaseException):
    """Ends a run that has nothing more to tell."""


class Run(threading.Thread):
    def __init__(self, model: nn.Module, batch: Any, threads: int) -> None:
        super().__init__(daemon=True)
        self.model, self.batch, self.mask = model, batch, token_mask(batch)
        self.orders: SimpleQueue[bool] = SimpleQueue()
        self.reports: SimpleQueue[Product | BaseException | None] = SimpleQueue()
        self.waits_at: Product | None = None
        # A new thread would not have the caller's stream.
        self.threads, device = threads, next(model.parameters()).device
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run(self) -> None:
        try:
            torch.set_num_threads(self.threads)
            if self.stream is not None:
                torch.cuda.set_stream(self.stream)
            with torch.no_grad():
                run_batch(self.model, self.batch)
        except BaseException as error:
            self.reports.put(error)
        else:
            self.reports.put(None)

    def wait(self, product: Product) -> None:
        self.reports.put(product)
        if not self.orders.get():
            raise Abandoned

    def advance(self) -> None:
        if self.ident is None:
            self.start()
        else:
            self.orders.put(True)
        self.waits_at, report = None, self.reports.get()
        if isinstance(report, BaseException):
            raise report
        self.waits_at = report

    def abandon(self) -> None:
        self.orders.put(False)
        if self.ident is not None:
            self.join()


@dataclass
class Moments:
    """Only the lower triangles are summed."""

    sums: Tensor
    tokens: Tensor
    made: list[Feedback] = field(default_factory=list)

    @staticmethod
    def blank(product: Product) -> "Moments":
        width, device = product.x.shape[-1], product.x.device
        sums = torch.zeros(product.parts, width, width, dtype=torch.float32, device=device)
        return Moments(sums, sums.new_zeros(product.parts))

    def add(self, first: int, rows: Tensor) -> None:
        for part, x in enumerate(rows, first):
            self.tokens[part] += len(x)
            wide = x.float()
            for start in range(0, x.shape[1], PANEL):
                end = start + PANEL
                self.sums[part, start:end, :end] += times(wide[:, start:end].T, wide[:, :end])

    def feedback(self) -> Feedback:
        if not self.made:
            tokens = self.tokens.clamp(min=1)[:, None]
            means = self.sums.tril_().div_(tokens[..., None])
            means += means.tril(-1).mT
            # Few tokens show correlations and sizes that are not there. So the first are drawn
            # toward 0, and the second toward their mean.
            energies = means.diagonal(dim1=1, dim2=2)
            energies += 2 * (means.shape[-1] * energies + energies.mean(1, keepdim=True)) / tokens
            self.made.append(Feedback(means, damping=DAMPING))
        return self.made[0]


def is_same(x: Tensor, other: Tensor) -> bool:
    return (x.data_ptr(), x.shape, x.stride()) == (other.data_ptr(), other.shape, other.stride())


class Lockstep:
    def __init__(
        self, model: nn.Module, weights: list[Weight], batches: list[Any], ceiling: float | None
    ) -> None:
        self.ceiling = ceiling
        self.left = {weight.names[0]: weight for weight in weights}
        twin = probed_twin(model, self.left, self.hear)
        threads = max(min(torch.get_num_threads(), MOST_THREADS // len(batches)), 1)
        self.runs = [Run(twin, batch, threads) for batch in batches]
        modules = [name.rpartition(".")[0] for name in self.left]
        # Where runs part ways, as among experts, the one that is behind goes first.
        self.places = {
            name: modules.index(own) for name, own in zip(self.left, modules, strict=True)
        }
        self.ranks = {name: rank for rank, name in enumerate(self.left)}
        self.open: dict[str, Moments] = {}
        self.last: tuple[list[tuple[Tensor, int]], Moments] | None = None

    def hear(self, product: Product) -> None:
        run = threading.current_thread()
        if product.name in self.left and isinstance(run, Run):
            run.wait(product)

    def turn(self, product: Product) -> tuple[int, int, int]:
        return self.places[product.name], product.first, self.ranks[product.name]

    def take(self, waiting: dict[Run, Product], product: Product) -> None:
        """Queries, keys and values have the same inputs, and so share their moments."""
        inputs = [(p.x, 0 if p.x.is_inference() else p.x._version) for p in waiting.values()]
        seen, moments = self.last or ([], None)
        pairs = zip(inputs, seen, strict=False)
        is_repeat = len(inputs) == len(seen) and product.parts == 1
        if moments and is_repeat and all(is_same(x, y) and v == w for (x, v), (y, w) in pairs):
            self.open[product.name] = moments
            return
        self.last = None
        if product.name not in self.open:
            self.open[product.name] = Moments.blank(product)
        rows = [real_rows(own, run.mask) for run, own in waiting.items()]
        if self.ceiling:
            sizes = [torch.linalg.vector_norm(x, dim=-1, keepdim=True) for x in rows]
            most = self.ceiling * torch.cat(sizes, 1).median()
            rows = [
                x.where(size <= most, x * (most / size)) if most else x
                for x, size in zip(rows, sizes, strict=True)
            ]
        together = max(TOKENS_AT_ONCE // max(1, *(x.shape[1] for x in rows)), 1)
        for start in range(0, len(rows), together):
            some = rows[start : start + together]
            self.open[product.name].add(product.first, torch.cat(some, 1) if some[1:] else some[0])
        if product.parts == 1:
            self.last = inputs, self.open[product.name]

    def finish(self, names: list[str]) -> Iterator[tuple[Weight, Feedback]]:
        for name in names:
            try:
                feedback = self.open.pop(name).feedback()
            except ValueError as error:
                raise ValueError(f"the inputs of {name} cannot be used: {error}") from None
            yield self.left.pop(name), feedback

    def walk(self) -> Iterator[tuple[Weight, Feedback]]:
        due = self.runs
        while self.left:
            for run in due:
                run.advance()
            waiting = {run: run.waits_at for run in self.runs if run.waits_at}
            due = [run for run, own in waiting.items() if own.name not in self.left]
            if due:
                continue
            if not waiting:
                break
            product = min(waiting.values(), key=self.turn)
            # Experts come one by one, so a stack is done once the runs have left its module.
            place = self.places[product.name]
            yield from self.finish([name for name in self.open if self.places[name] != place])
            waiting = {r: own for r, own in waiting.items() if self.turn(own) == self.turn(product)}
            self.take(waiting, product)
            if len(product.x) == product.parts:
                yield from self.finish([product.name])
            due = list(waiting)
        yield from self.finish(list(self.open))


def each_feedback(
    model: nn.Module, weights: list[Weight], batches: list[Any], ceiling: float | None = None
) -> Generator[tuple[Weight, Feedback | None], None, None]:
    """In the order of their use. Embeddings and those that entered no product come last, with None.

    With a ceiling, no token's input counts as more than so many times the median's size.
    """
    threads = torch.get_num_threads()
    # An embedding is read as it is, so errors that only cancel in a product would harm it.
    steps = Lockstep(
        model, [weight for weight in weights if not weight.is_gathered], batches, ceiling
    )
    try:
        yield from steps.walk()
    finally:
        for run in steps.runs:
            run.abandon()
        torch.set_num_threads(threads)  # The runs' number would hold for later threads.
    yield from (
        (weight, None) for weight in weights if weight.is_gathered or weight.names[0] in steps.left
    )
