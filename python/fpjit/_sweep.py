"""fpjit.sweep: what many specs lose on a model's tensors."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

from . import _c, _checks, _files
from ._classify import layers_of
from ._progress import is_terminal, run_interruptibly, show_progress
from ._spec import WHOLE_BLOCKS, Spec, SpecLike, as_spec
from ._sweep_c import Measurement, Request
from ._sweep_jobs import run_on
from ._sweep_results import Sweep

# Text as the command line takes it, one value, or several.
Axis: TypeAlias = str | int | Spec | Iterable[Any] | None


def read_source(source: Any) -> Request:
    if isinstance(source, str) and _c.is_distribution(_files.encode_path(source)):
        return Request(distribution=source)
    if isinstance(source, (str, bytes, os.PathLike)):
        return Request(path=_files.encode_path(source))
    if isinstance(source, Mapping):
        return Request(arrays=source)
    if isinstance(source, (list, tuple)) and all(getattr(item, "shape", ()) for item in source):
        return Request(arrays={str(index): item for index, item in enumerate(source)}, also=["*"])
    if hasattr(source, "state_dict"):
        return Request(arrays=source.state_dict(), layers=layers_of(source))
    return Request(arrays={"array": source})


def several(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def spell_block(block: tuple[Any, ...]) -> str:
    if block in WHOLE_BLOCKS:
        return WHOLE_BLOCKS[block]
    if len(block) != 2 or not all(isinstance(extent, Integral) for extent in block):
        raise TypeError(f"a tuple is one block's rows and columns, unlike {block}: list several")
    return "x".join(str(_checks.integer(extent, "a block's extent", 1)) for extent in block)


def spell_item(axis: str, item: Any) -> str:
    if item is None:
        return "default" if axis in ("bias", "rule") else "none"
    if _checks.is_bool(item):
        raise TypeError(f"{axis} takes the values to try, not {item}")
    if axis == "scale":
        return f"({as_spec(item)})" if ":" in str(as_spec(item)) else str(as_spec(item))
    if axis == "block" and isinstance(item, tuple):
        return spell_block(item)
    return str(item)


def spell_axis(axis: str, given: Axis) -> str:
    if isinstance(given, str):
        return given
    items = [given] if axis == "block" and isinstance(given, tuple) else several(given)
    return ",".join(spell_item(axis, item) for item in items)


class Watcher:
    def __init__(self, shows_progress: bool) -> None:
        self.shows_progress, self.goes_on = shows_progress, True

    def hear(self, share: float) -> bool:
        if self.shows_progress:
            show_progress(f"sweep: {share:.0%}")
        return self.goes_on

    def stop(self) -> None:
        self.goes_on = False


def sweep(
    source: Any,
    specs: Iterable[SpecLike] | SpecLike = None,
    *,
    bits: Axis = None,
    kinds: Axis = None,
    exponent: Axis = None,
    mantissa: Axis = None,
    bias: Axis = None,
    block: Axis = None,
    scale: Axis = None,
    rule: Axis = None,
    rotate: Axis = None,
    keys: str | None = None,
    tensors: str | Iterable[str] | None = None,
    also: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    seed: int | None = None,
    raw_spec: SpecLike = None,
    executor: Executor | None = None,
    quiet: bool = False,
) -> Sweep:
    """Measures what each candidate loses on each tensor.

    The source is a file, a checkpoint's index or folder, a distribution's name, an array, a list or
    a mapping of arrays, or a PyTorch module. The candidates are `specs`, and each legal mix of
    the ranges; with neither, the ranges' defaults. A tuple for `block` is one block, as Spec.block
    gives it, and a list is several.

    Of a model it takes the layers' weights, as `fpjit quantize` does. Shell patterns change that:
    `also` adds tensors, `tensors` replaces them, and `skip` leaves some out.

    An executor's workers need fpjit, and must see a file at the same path. Arrays are sent to them.
    """
    axes = {"bits": bits, "kinds": kinds, "exponent": exponent, "mantissa": mantissa, "bias": bias}
    axes |= {"block": block, "scale": scale, "rule": rule, "rotate": rotate, "keys": keys}
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    request = read_source(source)
    request = replace(
        request,
        raw_spec=None if raw_spec is None else as_spec(raw_spec),
        tensors=several(tensors),
        also=[*several(also), *(request.also if tensors is None else ())],
        skip=several(skip),
        specs=[str(as_spec(spec)) for spec in several(specs)],
        axes={name: spell_axis(name, given) for name, given in axes.items() if given is not None},
        seed=None if seed is None else _checks.seed(seed),
    )
    for name, given, listed in (
        ("specs", specs, request.specs),
        ("tensors", tensors, request.tensors),
    ):
        if given is not None and not listed:
            raise ValueError(f"{name} is empty; leave it out to get the default")

    whole, watcher = Measurement(request), Watcher(is_terminal() and not quiet)
    try:
        if executor is None:
            run_interruptibly(lambda: whole.run(watcher.hear), watcher.stop)
        else:
            path = request.path and os.path.abspath(request.path)
            run_on(executor, whole, replace(request, path=path), watcher.hear)
    finally:
        if watcher.shows_progress:
            show_progress("")
    return Sweep(whole.handle)
