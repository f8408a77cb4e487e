"""Pictures, as SVG."""

import os
from ctypes import POINTER, c_char_p, c_void_p, pointer
from dataclasses import dataclass, field
from pathlib import Path

from . import _c, _checks, _context, _files
from ._arrays import ArrayLike
from ._operands import read
from ._qtensor import QTensor
from ._spec import SpecLike, as_spec


class PlotOptions(_c.Sized):
    _fields_ = (
        _c.fields(_c.TensorPointer, "tensor")
        + _c.fields(c_char_p, "name")
        + _c.fields(c_void_p, "stream")
    )


c_plot = _files.checked("plot_format", _c.Handle, _c.Handle, POINTER(PlotOptions), _c.NewHandle)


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
    options = PlotOptions(name=_checks.optional_text(name, "name"))
    if x is not None:
        operand = read(x, "x")
        options.tensor, options.stream = pointer(operand.tensor()), operand.layout.place.stream()
    return Picture(_c.new_text(c_plot, _context.current, as_spec(spec)._handle, options))
