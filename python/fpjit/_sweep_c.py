"""A sweep in libfpjit-files."""

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char_p, c_uint64, pointer
from dataclasses import dataclass, field
from typing import Any

from . import _c, _checks, _context, _files
from ._place import Place
from ._spec import Spec, as_spec

AXES = ("bits", "kinds", "exponent", "mantissa", "bias", "block", "scale", "rule", "rotate", "keys")


@dataclass(frozen=True)
class Request:
    """All that makes a sweep. It pickles, to travel to a worker."""

    path: bytes | None = None
    distribution: str | None = None
    arrays: Mapping[str, Any] | None = None
    raw_spec: Spec | None = None
    layers: Mapping[str, int] = field(default_factory=dict)
    tensors: Sequence[str] = ()
    also: Sequence[str] = ()
    skip: Sequence[str] = ()
    specs: Sequence[str] = ()
    axes: Mapping[str, str] = field(default_factory=dict)
    seed: int | None = None


def text_list(texts: Sequence[str], name: str) -> Any:
    return (c_char_p * (len(texts) + 1))(*(_checks.text(text, name) for text in texts))


def is_contiguous(tensor: _c.Tensor) -> bool:
    codes = tensor.codes
    rows_follow = codes.row_stride == tensor.columns * codes.column_stride
    return bool(rows_follow and codes.bytes == tensor.rows * codes.row_stride)


def describe_array(name: str, value: Any, layer: int) -> tuple[_c.FileEntry, Place, Any]:
    """As for a file, but a tensor of real numbers also needs its spec."""
    entry, place, owner = _files.describe(name, value)
    if entry.dtype and entry.rank > 2 and not is_contiguous(entry.tensor.contents):
        # It may be a convolution, whose rows the sweep joins.
        entry, place, owner = _files.describe(name, place.export(place.compact(owner)))
    entry.layer = layer
    dtype_name = _files.DTYPES[entry.dtype.decode()] if entry.dtype else ""
    if "float" in dtype_name:
        entry.tensor.contents.spec = as_spec(dtype_name)._handle.address
    return entry, place, owner


class Measurement:
    """An fpjit_sweep, with the arrays that it reads."""

    def __init__(self, request: Request) -> None:
        self.described = [
            describe_array(name, value, request.layers.get(name, 0))
            for name, value in (request.arrays or {}).items()
        ]
        self.stream = _files.stream_of(self.described)
        options = _c.SweepOptions(
            path=request.path,
            distribution=_checks.optional_text(request.distribution, "the distribution"),
            raw_spec=request.raw_spec._handle.address if request.raw_spec else None,
            tensors=text_list(request.tensors, "a pattern"),
            also=text_list(request.also, "a pattern"),
            skip=text_list(request.skip, "a pattern"),
            specs=text_list(request.specs, "a spec"),
            seed=None if request.seed is None else pointer(c_uint64(request.seed)),
            **{name: _checks.text(text, name) for name, text in request.axes.items()},
        )
        if request.arrays is not None:
            options.entry_count = len(self.described)
            entries = (entry for entry, _, _ in self.described)
            options.entries = (_c.FileEntry * (len(self.described) + 1))(*entries)
        self.handle, self.info = _c.Owned(_c.sweep_free, _c.sweep_create, options), _c.SweepInfo()
        _c.sweep_describe(self.handle, self.info)

    def candidates(self) -> list[str]:
        handles = (_c.sweep_candidate(self.handle, i) for i in range(self.info.candidate_count))
        return [_c.spec_text(handle).decode() for handle in handles]

    def sizes(self) -> dict[str, int]:
        """The count of values of each tensor, in the sweep's order."""
        found, values = {}, c_uint64()
        for index in range(self.info.tensor_count):
            name = _c.sweep_tensor(self.handle, index, values).decode()
            found[name] = values.value
        return found

    def layers(self) -> dict[str, int]:
        return {name: _c.sweep_layer(self.handle, index) for index, name in enumerate(self.sizes())}

    def run(self, hear: Callable[[float], bool]) -> None:
        options = _c.SweepRunOptions(
            progress=_c.SweepRunOptionsProgress(lambda _, share: hear(share)), stream=self.stream
        )
        _c.sweep_run(_context.current, self.handle, options)

    def losses(self, tensor: int) -> list[bytes]:
        found = [_c.Loss() for _ in range(self.info.candidate_count)]
        for candidate, loss in enumerate(found):
            _c.sweep_loss(self.handle, tensor, candidate, loss)
        return [bytes(loss) for loss in found]

    def record(self, tensor: int, first_candidate: int, losses: Sequence[bytes]) -> None:
        for candidate, loss in enumerate(losses, first_candidate):
            _c.sweep_record(self.handle, tensor, candidate, _c.Loss.from_buffer_copy(loss))
