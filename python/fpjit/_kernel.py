"""Kernels from IR text."""

from collections.abc import Mapping
from ctypes import c_int64, c_size_t, pointer
from functools import lru_cache
from itertools import count, takewhile
from typing import Any

from . import _c, _checks, _context
from ._arrays import is_literal
from ._context import CACHED
from ._graph import parse_graph
from ._launch import Launch, conversion_to_packed, examples
from ._layout import Layout, Operand, fold
from ._operands import Result, given_result, new_result, read, read_together
from ._place import Place, Shape
from ._spec import Spec

OPTIONS = ("seed", "out")


class Kernel:
    """A compiled graph. Call it with each input and parameter by name."""

    def __init__(self, ir: str, *, device: Any = "cpu", schedule: str | None = None) -> None:
        self._ir, self._graph, self._device = ir, parse_graph(ir), parse_device(device)
        self._schedule = _checks.optional_text(schedule, "schedule")
        self._inputs, self._outputs = (
            self._graph.specs(_c.PORT_INPUT),
            self._graph.specs(_c.PORT_OUTPUT),
        )
        self._parameters = self._graph.names(_c.PORT_PARAMETER)
        for option in OPTIONS:
            if option in (*self._inputs, *self._parameters):
                raise ValueError(f"rename %{option}: that is the name of an option of the call")
        # Without the schedule, whose limits depend on how the inputs of a call are stored.
        self._dense = self._graph.prepare(_c.PrepareOptions(device=self._device))
        self._last_layouts: tuple[tuple[Layout, ...], tuple[Layout, ...]] | None = None

    def _dense_options(self) -> _c.PrepareOptions:
        return _c.PrepareOptions(device=self._device, schedule=self._schedule)

    def __repr__(self) -> str:
        takes, gives = ", ".join([*self._inputs, *self._parameters]), ", ".join(self._outputs)
        return f"<fpjit.Kernel ({takes}) -> ({gives}) on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        schedule = self._schedule and self._schedule.decode()
        return {"ir": self._ir, "device": self.device, "schedule": schedule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Kernel.__init__(self, state["ir"], device=state["device"], schedule=state["schedule"])

    @property
    def device(self) -> str:
        return f"cuda:{self._device.index}" if self._device.kind == _c.CUDA else "cpu"

    @property
    def inputs(self) -> dict[str, Spec]:
        return dict(self._inputs)

    @property
    def parameters(self) -> tuple[str, ...]:
        return self._parameters

    @property
    def outputs(self) -> dict[str, Spec]:
        return dict(self._outputs)

    @property
    def schedules(self) -> tuple[str, ...]:
        """Of each product, for tensors like those of the last call. Before that, for dense ones."""
        return self._of_each_product(_c.kernel_schedule)

    @property
    def arithmetic(self) -> tuple[str, ...]:
        """Likewise, which instructions multiply and add."""
        return self._of_each_product(_c.kernel_arithmetic)

    def _of_each_product(self, ask: Any) -> tuple[str, ...]:
        layouts = self._last_layouts
        if layouts:
            kernel = find_launch(self, *layouts).kernel
        else:
            kernel = self._graph.prepare(self._dense_options())
        found = (ask(kernel, product) for product in count())
        return tuple(words.decode() for words in takewhile(bool, found))

    @property
    def source(self) -> str:
        """The LLVM IR or CUDA C that is generated for dense tensors."""
        options = _c.EmitOptions(
            target=self.device.encode(), prepare=pointer(self._dense_options())
        )
        graph, context = self._graph.handle, _context.current
        return _c.new_text(lambda text: _c.emit(context, graph, options, text, c_size_t()))

    def __call__(self, /, *, seed: int | None = None, out: Any = None, **values: Any) -> Any:
        """Returns the one output, or else a dict of them by name. `out` takes the same form."""
        self._check_names(values)
        parameters = [_checks.real(values[name], name) for name in self._parameters]
        home, inputs = read_together({name: values[name] for name in self._inputs})
        if home.device_name != self.device:
            raise ValueError(f"the kernel is on {self.device}, the arrays on {home.device_name}")
        for name, spec in self._inputs.items():
            if is_literal(values[name]):  # It has no format of its own.
                conversion = conversion_to_packed(inputs[name].layout, spec)
                inputs[name] = Operand(conversion.layout, conversion.run(inputs[name], seed))
        layouts = tuple(operand.layout for operand in inputs.values())
        results = self._make_results(home, output_shapes(self, layouts), out)
        outputs = [result.operand for result in results.values()]
        all_layouts = layouts, tuple(operand.layout for operand in outputs)
        launch, self._last_layouts = find_launch(self, *all_layouts), all_layouts
        arrays = [array for operand in (*inputs.values(), *outputs) for array in operand.arrays]
        launch.run(tuple(arrays), seed, parameters)
        finished = {name: result.finish() for name, result in results.items()}
        return finished if len(finished) > 1 else finished.popitem()[1]

    def _check_names(self, values: dict[str, Any]) -> None:
        names = [*self._inputs, *self._parameters]
        faults = [f"{name} is missing" for name in names if name not in values]
        faults += [f"{name} is unknown" for name in values if name not in names]
        if faults:
            raise TypeError(f"the kernel takes {', '.join(names)}, but {' and '.join(faults)}")

    def _make_results(self, home: Place, shapes: list[Shape], out: Any) -> dict[str, Result]:
        if out is None:
            out = {}
        elif not isinstance(out, Mapping):
            if len(self._outputs) > 1:
                raise TypeError("out must be a dict, because the kernel has several outputs")
            out = dict.fromkeys(self._outputs, out)
        for name in out:
            if name not in self._outputs:
                raise ValueError(f"the kernel's outputs are {', '.join(self._outputs)}, not {name}")
        return {
            name: given_matrix(out[name], spec, shape)
            if name in out
            else new_result(home, spec, shape)
            for (name, spec), shape in zip(self._outputs.items(), shapes, strict=True)
        }


def given_matrix(out: Any, spec: Spec, matrix: Shape) -> Result:
    """Any shape that folds into the matrix will do."""
    shape = read(out, "out").shape
    return given_result(out, spec, shape if fold(shape) == matrix else matrix)


@lru_cache(CACHED)
def output_shapes(kernel: Kernel, inputs: tuple[Layout, ...]) -> list[Shape]:
    arguments = _c.Arguments(inputs=examples(inputs), input_count=len(inputs))
    shapes: list[Shape] = []
    for index in range(len(kernel._outputs)):
        rows, columns = c_int64(), c_int64()
        _c.kernel_output_shape(kernel._dense, arguments, index, rows, columns)
        shapes.append((rows.value, columns.value))
    return shapes


@_context.holds_kernels
def find_launch(kernel: Kernel, inputs: tuple[Layout, ...], outputs: tuple[Layout, ...]) -> Launch:
    return Launch(kernel._graph, inputs, outputs, kernel._schedule)


def parse_device(device: Any) -> _c.Device:
    parsed = _c.Device()
    name = str(device) if hasattr(device, "type") else device  # As a torch.device does.
    _c.device_parse(_checks.text(name, "the device"), parsed)
    return parsed


def compile(ir: str, *, device: Any = "cpu", schedule: str | None = None) -> Kernel:
    """Compiles IR text for "cpu", "cuda" or "cuda:N". A schedule serves each of its products."""
    return Kernel(ir, device=device, schedule=schedule)
