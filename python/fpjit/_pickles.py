"""The names that pickles hold. Users keep those for years, so none may be a private one."""

import sys
from collections.abc import Iterable

from . import _c
from ._foreign import Foreign, foreign_place
from ._numpy import NUMPY
from ._place import Place
from ._torch import torch_place

DLPACK = "dlpack:"


def publish(package: str, names: Iterable[str]) -> None:
    """Makes pickle find these classes and functions in the package, whichever file has them."""
    for name in names:
        public = getattr(sys.modules[package], name)
        public.__module__ = package
        for member in vars(public).values():
            if isinstance(member, staticmethod):  # Pickle asks it for its module, not its class.
                member.__func__.__module__ = package


def library_name(place: Place) -> str:
    if isinstance(place, Foreign):
        return DLPACK + (place.module or "")
    return "numpy" if place is NUMPY else "torch"


def named_place(library: str, device: str) -> Place:
    kind, _, number = device.partition(":")
    index = int(number or 0)
    if library.startswith(DLPACK):
        module = library.removeprefix(DLPACK) or None
        return foreign_place(module, _c.CUDA if kind == "cuda" else _c.CPU, index)
    if library == "numpy" and kind != "cpu":
        raise ValueError(f"NumPy has no arrays on {device}: pass library='torch'")
    return NUMPY if library == "numpy" else torch_place(kind, index)
