"""Runs kernels. A warm launch only fills in addresses, and makes one call to C."""

from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_uint64, pointer
from operator import index
from typing import Any

from . import _c, _checks, _context
from ._graph import Graph, cast_graph, transposed_spec
from ._layout import (
    Blueprint,
    Layout,
    Operand,
    array_blueprint,
    data_word,
    packed_blueprint,
)
from ._place import Place, check_together
from ._spec import Spec, roles_of, with_key


def examples(layouts: Sequence[Layout]) -> Any:
    return (_c.Tensor * len(layouts))(*(layout.example for layout in layouts))


class Frame:
    """The arguments of one launch, which one thread has at a time."""

    def __init__(self, layouts: Sequence[Layout], input_count: int) -> None:
        self.tensors = examples(layouts)
        self.words = memoryview(self.tensors).cast("B").cast("Q")
        self.arguments = _c.Arguments(
            inputs=self.tensors,
            input_count=input_count,
            outputs=pointer(self.tensors[input_count]),
            output_count=len(layouts) - input_count,
        )
        self.error = _c.Error()
        self.arguments_pointer, self.error_pointer = byref(self.arguments), byref(self.error)
        self.has_options = False

    def set_options(self, seed: int | None, parameters: Sequence[float], place: Place) -> None:
        self.arguments.seed = seed_pointer(seed)
        self.arguments.parameters_f64 = (c_double * len(parameters))(*parameters)
        self.arguments.parameter_count = len(parameters)
        self.arguments.stream = place.stream()
        self.has_options = seed is not None


class Launch:
    """A graph's kernel, prepared for the layouts of its inputs and outputs."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        schedule: bytes | None = None,
        allows_any_prepacked: bool = False,
    ) -> None:
        self.layouts, self.input_count = (*inputs, *outputs), len(inputs)
        check_together([layout.place for layout in self.layouts])
        self.place = outputs[0].place
        options = _c.PrepareOptions(
            device=self.place.device,
            inputs=examples(inputs),
            input_count=len(inputs),
            outputs=examples(outputs),
            output_count=len(outputs),
            schedule=schedule,
            allows_any_prepacked=allows_any_prepacked,
        )
        self.kernel = graph.prepare(options, self.place.context)
        planes = [
            (data_word(number, layout.spec, plane.role), layout.place.address, plane)
            for number, layout in enumerate(self.layouts)
            for plane in layout.planes
        ]
        self.slots: list[tuple[int, int, Callable[[Any], int], int]] = [
            (position, word, address, plane.offset)
            for position, (word, address, plane) in enumerate(planes)
            if plane.bytes
        ]
        self.idle: list[Frame] = []

    def take_addresses(self, places: Sequence[tuple[int, int]]) -> None:
        """Makes `run` take addresses. Each plane's place is one's index, and bytes to add to it."""
        self.slots = [
            (places[position][0], word, index, offset - places[position][1])
            for position, word, _, offset in self.slots
        ]

    def run(
        self, arrays: tuple[Any, ...], seed: int | None, parameters: Sequence[float] = ()
    ) -> None:
        """Takes the array of each plane of each layout."""
        try:
            frame = self.idle.pop()
        except IndexError:
            frame = Frame(self.layouts, self.input_count)
        words, place = frame.words, self.place
        for position, word, address, offset in self.slots:
            words[word] = address(arrays[position]) - offset
        if seed is not None or parameters or place.is_gpu or frame.has_options:
            frame.set_options(seed, parameters, place)
        context = place.context or _context.current
        if _c.call_unchecked(
            context.reference,
            self.kernel.reference,
            frame.arguments_pointer,
            frame.error_pointer,
        ):
            raise _c.exception_of(frame.error)
        self.idle.append(frame)
        if place.is_gpu:
            place.finish()


def seed_pointer(seed: int | None) -> Any:
    return None if seed is None else pointer(c_uint64(_checks.seed(seed)))


def logical_spec(layout: Layout) -> Spec:
    return transposed_spec(layout.spec) if layout.is_transposed else layout.spec


def ir_type(layout: Layout) -> Spec:
    """With a key for each plane that the tensor has and its spec does not name."""
    spec = logical_spec(layout)
    for role, key in {"zeros": "zeros=supplied", "tensor_scale": "tensor_scale=supplied"}.items():
        if role in layout.roles and role not in roles_of(spec):
            spec = with_key(spec, key)
    return spec


@_context.holds_kernels
def cast_launch(source: Layout, through: Spec | None, target: Layout) -> Launch:
    casts = [through, ir_type(target)] if through else [ir_type(target)]
    return Launch(cast_graph(ir_type(source), casts), [source], [target])


def cast(
    source: Operand, target: Operand, through: Spec | None = None, seed: int | None = None
) -> None:
    cast_launch(source.layout, through, target.layout).run(source.arrays + target.arrays, seed)


class Conversion:
    """A cast into new memory, with all that depends only on layouts worked out beforehand."""

    def __init__(self, source: Layout, through: Spec | None, blueprint: Blueprint) -> None:
        self.layout, self.arrays = blueprint.layout, blueprint.arrays
        self.empty = self.layout.place.empty
        self.launch = cast_launch(source, through, self.layout)

    def run(self, source: Operand, seed: int | None) -> tuple[Any, ...]:
        """Returns the array of each plane of the result."""
        empty = self.empty
        made: tuple[Any, ...] = ()
        for shape, dtype in self.arrays:
            made += (empty(shape, dtype),)
        self.launch.run(source.arrays + made, seed)
        return made


@_context.holds_kernels
def conversion_to_packed(source: Layout, spec: Spec) -> Conversion:
    return Conversion(source, None, packed_blueprint(source.place, spec, source.logical_shape, ()))


@_context.holds_kernels
def conversion_to_array(source: Layout, through: Spec | None, spec: Spec) -> Conversion:
    blueprint = array_blueprint(source.place, spec, source.logical_shape, None)
    return Conversion(source, through, blueprint)


def call_with_options(
    function: Any, *arguments: Any, seed: int | None, **tensors: Operand | None
) -> None:
    """Makes a one-line call that ends in fpjit_cast_options."""
    named = {name: operand for name, operand in tensors.items() if operand}
    pointers = {name: pointer(operand.tensor()) for name, operand in named.items()}
    options = _c.CastOptions(seed=seed_pointer(seed), **pointers)
    call(function, *arguments, options=options, also=list(named.values()))


def call(
    function: Any,
    *arguments: Any,
    options: Any,
    also: Sequence[Operand] = (),
    results: Sequence[Any] = (),
) -> None:
    """Makes a one-line call on its operands' stream. `also` lists those that the options hold."""
    operands = [argument for argument in arguments if isinstance(argument, Operand)]
    places = [operand.layout.place for operand in (*operands, *also)]
    check_together(places)
    options.stream = places[0].stream()
    converted = [given.tensor() if isinstance(given, Operand) else given for given in arguments]
    function(places[0].context or _context.current, *converted, options, *results)
    if places[0].is_gpu:
        places[0].finish()
