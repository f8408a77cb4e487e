"""Graphs, parsed from IR text."""

from functools import cache

from . import _c, _checks, _context
from ._spec import Spec, from_handle


class Graph:
    def __init__(self, text: str) -> None:
        source = _checks.text(text, "the IR")
        self.handle = _c.Owned(_c.graph_free, _c.graph_parse, source, len(source))

    def names(self, port: int) -> tuple[str, ...]:
        count = _c.graph_port_count(self.handle, port)
        return tuple(_c.graph_port_name(self.handle, port, i).decode() for i in range(count))

    def spec(self, port: int, index: int) -> Spec:
        return from_handle(_c.Owned(_c.spec_free, _c.graph_port_spec, self.handle, port, index))

    def prepare(self, options: _c.PrepareOptions) -> _c.Owned:
        return _c.Owned(_c.kernel_free, _c.prepare, _context.current, self.handle, options)


@cache
def transposed_spec(spec: Spec) -> Spec:
    """Blocks and rotations turn with their tensor."""
    return Graph(f"%x = input {spec}\n%t = transpose %x\noutput %t").spec(_c.OUTPUT, 0)
