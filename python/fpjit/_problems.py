"""What fpjit.tune and fpjit.schedules are asked about: a graph, and the layouts of its inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import _c, _checks
from ._batches import Stack, locate_factors, product_shapes
from ._foreign import foreign_place
from ._graph import Graph, parse_graph, product_graph
from ._kernel import Kernel, parse_device
from ._launch import examples, ir_type, logical_spec
from ._layout import Layout, Operand, layout_of, packed_blueprint
from ._matmul import accumulator_fields, stack_factors
from ._operands import read
from ._place import Place, check_together
from ._spec import F32, Spec, SpecLike, as_spec


class Problem(NamedTuple):
    graph: Graph
    inputs: list[Layout]

    def options(self) -> _c.PrepareOptions:
        device, count = self.inputs[0].place.device, len(self.inputs)
        return _c.PrepareOptions(device=device, inputs=examples(self.inputs), input_count=count)


def read_problem(work: Sequence[Any], device: Any, **product: Any) -> Problem:
    """`product` holds the options of matmul that bear on its schedule."""
    place = None if device is None else place_on(device)
    if len(work) == 2 and isinstance(work[0], (str, Kernel)):
        for name, value in product.items():
            if value is not None:
                raise TypeError(f"{name} is for a single product: IR text says that itself")
        problem = program_problem(work[0], work[1], place)
    elif len(work) == 2:
        problem = product_problem(operand_layouts(work[0], work[1], product), **product)
    elif len(work) == 3:
        layouts = sized_layouts(work[0], work[1], work[2], place or place_on("cpu"))
        problem = product_problem(layouts, **product)
    else:
        raise TypeError(
            "give two operands, or (M, N, K) and two specs, or IR text and a dict of its inputs"
        )
    found = problem.inputs[0].place.device_name
    if place and place.device_name != found:
        raise ValueError(f"the device is {place.device_name}, but the arrays are on {found}")
    return problem


def place_on(device: Any) -> Place:
    parsed = parse_device(device)
    return foreign_place(None, parsed.kind, parsed.index)


def product_problem(
    inputs: list[Layout], to: SpecLike, acc: SpecLike, promote: int | None, quantize_a: SpecLike
) -> Problem:
    graph = product_graph(
        [ir_type(layout) for layout in inputs],
        None if quantize_a is None else as_spec(quantize_a),
        F32 if to is None else as_spec(to),
        _c.GemmOptions(**accumulator_fields(acc, promote)),
    )
    return Problem(graph, inputs)


def operand_layouts(a: Any, b: Any, product: Mapping[str, Any]) -> list[Layout]:
    """Of one product of the batch, as matmul would hand it to C."""
    _, left, right = locate_factors(a, b)
    check_together([left.place, right.place])
    batch, shape = product_shapes(left.shape, right.shape)
    if not math.prod(batch):
        raise ValueError(f"there is nothing to multiply: the result has the shape {shape}")
    to = F32 if product["to"] is None else as_spec(product["to"])
    has_blocks = product["quantize_a"] is not None or to._has_blocks
    first, second, count = stack_factors(left, right, batch, has_blocks)
    return [one_matrix(first, count), one_matrix(second, count)]


def one_matrix(matrices: Stack, count: int) -> Layout:
    old = matrices.operand.layout
    if matrices.is_shared or not count:
        return old
    return layout_of(old.place, old.spec, old.shape[-2:], old.planes, old.is_transposed)


def sized_layouts(sizes: Any, a: SpecLike, b: SpecLike, place: Place) -> list[Layout]:
    extents = _checks.shape(sizes)
    if len(extents) != 3:
        raise ValueError(f"the sizes must be (M, N, K), but they are {extents}")
    m, n, k = extents
    return [matrix_layout(place, a, m, k), matrix_layout(place, b, k, n)]


def matrix_layout(place: Place, spec: SpecLike, rows: int, columns: int) -> Layout:
    """A spec that ends in .T is that of the matrix's transpose, which is what is stored."""
    if isinstance(spec, str) and spec.rstrip().upper().endswith(".T"):
        stored = dense_layout(place, as_spec(spec.rstrip()[:-2]), (columns, rows))
        return Operand(stored, ()).transposed().layout
    return dense_layout(place, as_spec(spec), (rows, columns))


def dense_layout(place: Place, spec: Spec, shape: tuple[int, ...]) -> Layout:
    return packed_blueprint(place, spec, shape, ()).layout


def program_problem(program: str | Kernel, values: Any, place: Place | None) -> Problem:
    graph = program._graph if isinstance(program, Kernel) else parse_graph(program)
    specs = graph.specs(_c.PORT_INPUT)
    if not isinstance(values, Mapping):
        raise TypeError(f"IR text needs a dict of its inputs, not {type(values).__name__}")
    if set(values) - set(graph.names(_c.PORT_PARAMETER)) != set(specs):
        names = ", ".join(map(str, values)) or "none"
        raise TypeError(f"the inputs are {', '.join(specs)}, but those given are {names}")
    found = {
        name: read(values[name], name).layout
        for name in specs
        if not isinstance(values[name], tuple)
    }
    for name, layout in found.items():
        given, wanted = logical_spec(layout), specs[name]
        if (given._format, given.block) != (wanted._format, wanted.block):
            raise ValueError(f"{name} is {given}, but the graph has {wanted}")
    if found:
        check_together([layout.place for layout in found.values()])
        place = next(iter(found.values())).place
    place = place or place_on(program.device if isinstance(program, Kernel) else "cpu")
    inputs = [
        found.get(name) or dense_layout(place, spec, _checks.shape(values[name]))
        for name, spec in specs.items()
    ]
    return Problem(graph, inputs)
