"""Schedules, the search for the fastest, and the tables of those that won."""

from ctypes import c_size_t, pointer
from dataclasses import dataclass
from typing import Any

from . import _c, _checks, _context
from ._problems import Problem, read_problem
from ._progress import is_terminal, run_interruptibly, show_progress
from ._spec import SpecLike


@dataclass(frozen=True)
class Candidate:
    """A schedule that was tried. If it was passed over, it has a failure and no speed."""

    product: int
    schedule: str
    seconds: float | None
    gflops: float | None
    failure: str | None
    is_heuristic: bool
    is_winner: bool
    is_recorded: bool
    is_tie: bool = False  # It was not shown to be slower than the winner, and has that one's time.
    summary: str | None = None  # These three are set for a winner.
    gain: tuple[float, float, float] | None = None  # Over the heuristic, with its 95% interval.
    share_of_limit: float | None = None

    def __str__(self) -> str:
        flags = {"winner": self.is_winner, "heuristic": self.is_heuristic, "tie": self.is_tie}
        notes = ", ".join(filter(None, [*(word for word in flags if flags[word]), self.failure]))
        speed = f"{1e3 * self.seconds:10.4f} {self.gflops:9.1f}" if self.seconds else " " * 20
        return f"{self.product:7} {speed}  {self.schedule}{f'  ({notes})' if notes else ''}"


HEADING = f"product {'ms':>10} {'GFLOP/s':>9}  schedule"


def read_candidate(given: _c.Candidate) -> Candidate:
    is_timed = not given.failure and given.seconds > 0
    limit = max(given.reading_seconds, given.arithmetic_seconds)
    return Candidate(
        given.product,
        given.schedule.decode(),
        given.seconds if is_timed else None,
        given.operations / given.seconds / 1e9 if is_timed else None,
        given.failure.decode(errors="replace") if given.failure else None,
        given.is_heuristic,
        given.is_winner,
        given.is_recorded,
        given.is_tie,
        given.summary.decode() if given.summary else None,
        (given.gain, given.least_gain, given.most_gain) if given.gain else None,
        limit / given.seconds if limit and is_timed else None,
    )


class Search:
    def __init__(self, budget: float, shows_progress: bool) -> None:
        self.budget, self.shows_progress = budget, shows_progress
        self.tried, self.ranking = 0, list[Candidate]()
        self.goes_on = True

    def hear(self, _: Any, given: Any) -> bool:
        self.tried += not given.contents.is_winner
        if self.shows_progress:
            percent = min(99, int(100 * given.contents.spent_seconds / self.budget))
            show_progress(f"tune: {percent}%, {self.tried} tried")
        return self.goes_on

    def rank(self, _: Any, given: Any) -> bool:
        self.ranking.append(read_candidate(given.contents))
        return True

    def run(self, problem: Problem) -> None:
        options = _c.TuneOptions(
            prepare=pointer(problem.options()),
            budget_seconds=self.budget,
            report=_c.CandidateCallback(self.hear),
            rank=_c.CandidateCallback(self.rank),
        )
        context = _context.current
        run_interruptibly(lambda: _c.tune(context, problem.graph.handle, options), self.stop)

    def stop(self) -> None:
        self.goes_on = False


def tune(
    *work: Any,
    to: SpecLike = None,
    acc: SpecLike = None,
    promote: int | None = None,
    quantize_a: SpecLike = None,
    device: Any = None,
    budget: float = 10,
    quiet: bool = False,
) -> list[Candidate]:
    """Times schedules for about `budget` seconds. Later calls and processes use the winners.

        tune(x, w.T)                               the operands of matmul, which are not read
        tune((M, N, K), "bf16", "mxfp4.T")         sizes and specs; with .T, b is stored N x K
        tune(ir, {"x": x, "w": (4096, 4096)})      IR text or a Kernel, with inputs or their shapes

    It prints the candidates and returns them, each product's winner first and then by speed.
    Ctrl-C stops the search: the best so far wins, and KeyboardInterrupt follows.
    """
    problem = read_problem(work, device, to=to, acc=acc, promote=promote, quantize_a=quantize_a)
    search = Search(_checks.seconds(budget, "budget"), is_terminal() and not quiet)
    try:
        search.run(problem)
    finally:
        _context.forget_kernels()
        if search.shows_progress:
            show_progress("")
        if search.ranking and not quiet:
            summaries = [c.summary for c in search.ranking if c.summary]
            print(*summaries, HEADING, *search.ranking, sep="\n")
    return search.ranking


def schedules(
    *work: Any,
    to: SpecLike = None,
    acc: SpecLike = None,
    promote: int | None = None,
    quantize_a: SpecLike = None,
    device: Any = None,
    product: int = 0,
) -> list[str]:
    """The legal schedules that suit the work, given as to tune. The heuristic's is the first."""
    problem = read_problem(work, device, to=to, acc=acc, promote=promote, quantize_a=quantize_a)
    given = problem.graph.handle, problem.options(), _checks.integer(product, "product", 0)
    return _c.new_text(_c.schedules, _context.current, *given).splitlines()


def export_tuning() -> str:
    """All winners, as a table of text."""
    return _c.new_text(_c.tuning_export, _context.current)


def import_tuning(table: str) -> int:
    """Records the entries of a table and counts them. If it has a mistake, none is recorded."""
    text, entries = _checks.text(table, "the table"), c_size_t()
    try:
        _c.tuning_import(_context.current, text, len(text), entries)
    finally:
        _context.forget_kernels()
    return entries.value


def clear_tuning() -> None:
    """Forgets all winners, those in the cache directory too."""
    try:
        _c.tuning_clear(_context.current)
    finally:
        _context.forget_kernels()
