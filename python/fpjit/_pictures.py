"""Pictures, as SVG."""

import os
from ctypes import pointer
from dataclasses import dataclass, field
from pathlib import Path

from . import _c, _checks, _context
from ._arrays import ArrayLike
from ._operands import read
from ._qtensor import QTensor
from ._spec import SpecLike, as_spec


@dataclass(frozen=True)
class Picture:
    """A self-contained SVG, which a notebook displays."""

    svg: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"the path must end in .svg, unlike {path!r}")
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def plot(
    spec: SpecLike, x: ArrayLike | QTensor | None = None, *, name: str | None = None
) -> Picture:
    """Draws a format's values and relative error, over the histogram of x after its scaling."""
    options = _c.PlotOptions(name=_checks.optional_text(name, "name"))
    if x is not None:
        operand = read(x, "x")
        options.tensor, options.stream = pointer(operand.tensor()), operand.layout.place.stream()
    return Picture(_c.new_text(_c.plot_format, _context.current, as_spec(spec)._handle, options))
