"""Graphs: parsed from IR text, or built for one product."""

from collections.abc import Sequence
from ctypes import c_void_p
from functools import lru_cache

from . import _c, _checks, _context
from ._spec import MOST_RECENT, Spec, as_spec, from_handle


class Graph:
    def __init__(self, handle: _c.Owned) -> None:
        self.handle = handle

    def names(self, port: int) -> tuple[str, ...]:
        count = _c.graph_port_count(self.handle, port)
        return tuple(_c.graph_port_name(self.handle, port, i).decode() for i in range(count))

    def spec(self, port: int, index: int) -> Spec:
        return from_handle(_c.Owned(_c.spec_free, _c.graph_port_spec, self.handle, port, index))

    def specs(self, port: int) -> dict[str, Spec]:
        return {name: self.spec(port, i) for i, name in enumerate(self.names(port))}

    def prepare(self, options: _c.PrepareOptions, context: _c.Owned | None = None) -> _c.Owned:
        context = context or _context.current
        return _c.Owned(_c.kernel_free, _c.prepare, context, self.handle, options)


def parse_graph(text: str) -> Graph:
    source = _checks.text(text, "the IR")
    return Graph(_c.Owned(_c.graph_free, _c.graph_parse, source, len(source)))


def create_graph(handle: c_void_p) -> None:
    handle.value = _c.graph_create()


def cast_graph(source: Spec, casts: Sequence[Spec]) -> Graph:
    """With no casts, it copies."""
    graph = _c.Owned(_c.graph_free, create_graph)
    value = _c.graph_input(graph, b"x", source._handle)
    for spec in casts:
        value = _c.graph_cast(graph, value, spec._handle, 0)
    _c.graph_output(graph, b"out", value)
    _c.graph_check(graph)
    return Graph(graph)


def layer_graph(x: Spec, weight: Spec, bias: Spec | None, transposes: bool) -> Graph:
    graph = _c.Owned(_c.graph_free, create_graph)
    a, b = _c.graph_input(graph, b"x", x._handle), _c.graph_input(graph, b"w", weight._handle)
    # The same rotation of x cancels that of the weights, which then need not be decoded first.
    run = weight._info.rotate_columns if transposes else weight._info.rotate_rows
    if run > 1 and x.bits < 64:
        a = _c.graph_cast(graph, a, as_spec(f"f32:rotate={run}")._handle, 0)
    options = _c.GemmOptions(to=x._handle.address)
    options.bias = _c.graph_input(graph, b"b", bias._handle) if bias else 0
    b = _c.graph_transpose(graph, b) if transposes else b
    _c.graph_output(graph, b"y", _c.graph_gemm(graph, a, b, options))
    _c.graph_check(graph)
    return Graph(graph)


def product_graph(
    operands: Sequence[Spec], quantize_a: Spec | None, to: Spec, options: _c.GemmOptions
) -> Graph:
    graph = _c.Owned(_c.graph_free, create_graph)
    a = _c.graph_input(graph, b"a", operands[0]._handle)
    b = _c.graph_input(graph, b"b", operands[1]._handle)
    if quantize_a:
        a = _c.graph_cast(graph, a, quantize_a._handle, 0)
    needs_cast = to._has_blocks or to._info.rotate_rows * to._info.rotate_columns > 1
    options.to = None if needs_cast else to._handle.address
    c = _c.graph_gemm(graph, a, b, options)
    _c.graph_output(graph, b"c", _c.graph_cast(graph, c, to._handle, 0) if needs_cast else c)
    _c.graph_check(graph)
    return Graph(graph)


@lru_cache(MOST_RECENT)
def transposed_spec(spec: Spec) -> Spec:
    """Blocks and rotations turn with their tensor."""
    return from_handle(_c.Owned(_c.spec_free, _c.spec_transpose, spec._handle))
