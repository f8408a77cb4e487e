"""What a sweep found."""

import json
import os
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from . import _c, _checks, _files
from ._pictures import Picture
from ._spec import Spec, as_spec

KINDS = {".json": _c.REPORT_JSON, ".csv": _c.REPORT_CSV, ".svg": _c.REPORT_SVG}


@dataclass(frozen=True)
class Figures:
    """What one spec loses. `clipped` and `flushed` are shares of all values."""

    spec: Spec
    bits_per_value: float
    sqnr_db: float
    mean_error: float
    rms_error: float
    largest_error: float
    clipped: float
    flushed: float


def read_figures(row: dict[str, Any]) -> Figures:
    return Figures(as_spec(row["spec"]), *(float(row[f.name]) for f in fields(Figures)[1:]))


def report_options(kind: int, budget: float | None, lists_all: bool = False) -> Any:
    bits = 0.0 if budget is None else _checks.real(budget, "budget")
    if budget is not None and not bits > 0:
        raise ValueError(f"budget must be a positive number of bits per value, but it is {bits}")
    return _c.ReportOptions(kind=kind, budget=bits, lists_all=lists_all)


class Sweep:
    """What `sweep` returns. It prints as its Pareto front, and a notebook draws it."""

    def __init__(self, handle: _c.Owned) -> None:
        self._handle = handle

    def _report(self, kind: int, budget: float | None = None, lists_all: bool = False) -> str:
        return _c.new_text(_c.sweep_report, self._handle, report_options(kind, budget, lists_all))

    @cached_property
    def _totals(self) -> Any:
        return json.loads(self._report(_c.REPORT_TOTALS))

    @property
    def candidates(self) -> list[Figures]:
        """Over all tensors, by bits per value and then by error."""
        return [read_figures(row) for row in self._totals["candidates"]]

    @property
    def front(self) -> list[Figures]:
        """The candidates that no other beats in both bits and error."""
        return [read_figures(row) for row in self._totals["candidates"] if row["on_front"]]

    @cached_property
    def tensors(self) -> dict[str, list[Figures]]:
        """The figures of each tensor that counts, in the order of `candidates`."""
        found = json.loads(self._report(_c.REPORT_JSON))["tensors"]
        return {t["name"]: list(map(read_figures, t["results"])) for t in found if t["results"]}

    @property
    def left_out(self) -> dict[str, str]:
        """The reason for each tensor that does not count, such as a NaN in it."""
        return {row["name"]: row["reason"] for row in self._totals["left_out"]}

    def plan(self, budget: float) -> dict[str, Spec]:
        """A spec for each tensor, within so many bits per value. Keep any that it lacks."""
        chosen = json.loads(self._report(_c.REPORT_PLAN, budget))["tensors"]
        return {name: as_spec(spec) for name, spec in chosen.items() if spec}

    def table(self, *, budget: float | None = None, lists_all: bool = False) -> str:
        return self._report(_c.REPORT_TABLE, budget, lists_all)

    def plot(self, *, budget: float | None = None) -> Picture:
        return Picture(self._report(_c.REPORT_SVG, budget))

    def save(self, path: _files.FilePath, *, budget: float | None = None) -> None:
        """Writes .json, .csv or .svg. With a budget, `fpjit quantize --plan` takes the .json."""
        ending = os.path.splitext(os.fsdecode(path))[1].lower()
        if ending not in KINDS:
            raise ValueError(f"the path must end in .json, .csv or .svg, unlike {path!r}")
        _c.sweep_save(self._handle, report_options(KINDS[ending], budget), _files.encode_path(path))

    def __repr__(self) -> str:
        return self.table().rstrip()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Sweep does not pickle, but its figures and plans do, and it can be saved"
        )

    def _repr_svg_(self) -> str:
        return self.plot().svg
