"""The C library through ctypes: all the names of its headers, as _headers spells them."""

import os
import sys
from collections.abc import Callable
from ctypes import CDLL, c_void_p, get_errno, string_at
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._headers import Bindings

WHOLE = 2**63 - 1
CHECKOUT = Path(__file__).resolve().parents[2]


def find_directory() -> Path:
    """Where the libraries and the command are: in the package, or else in a checkout's build."""
    directories = [*sys.modules["fpjit"].__path__, os.getenv("FPJIT_BUILD", CHECKOUT / "build")]
    for directory in map(Path, directories):
        if (directory / "libfpjit.so").exists():
            return directory
    raise ImportError(
        f"libfpjit.so is in none of {', '.join(map(str, directories))}: "
        "run `pip install .` or `./dev build` in the checkout"
    )


def exception_of(error: Any) -> Exception:
    """Every other status is the caller's mistake, and so a ValueError."""
    kinds = {
        "MEMORY": MemoryError,
        "COMPILER": RuntimeError,
        "SYSTEM": OSError,
        "DEVICE": RuntimeError,
    }
    by_status = {bindings.names[f"ERROR_{name}"]: kind for name, kind in kinds.items()}
    return by_status.get(error.status, ValueError)(error.message.decode(errors="replace"))


def exception_of_files(error: Any) -> Exception:
    """Its OSError has the errno, and so the usual subclass."""
    found = exception_of(error)
    return OSError(get_errno(), str(found)) if isinstance(found, OSError) else found


def header(name: str) -> str:
    folder = DIRECTORY if (DIRECTORY / "include").is_dir() else CHECKOUT
    return (folder / "include" / name).read_text(encoding="utf-8")


DIRECTORY = find_directory()
# A CDLL releases the GIL for each call.
library = CDLL(str(DIRECTORY / "libfpjit.so"))
files_library = CDLL(str(DIRECTORY / "libfpjit-files.so"), use_errno=True)
bindings = Bindings()
bindings.add_header(header("fpjit.h"), library, exception_of)
bindings.add_header(
    header("fpjit_files.h") + header("fpjit_sweep.h"), files_library, exception_of_files
)
globals().update(bindings.names)
# With no declared parameters, ctypes passes ready-made references on in far less time.
call_unchecked = library["fpjit_call"]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


class Owned:
    """What a C call made, until the last user lets go. It passes to C as its pointer."""

    def __init__(self, release: Callable[[c_void_p], None], make: Callable[..., None], *given: Any):
        self._as_parameter_ = c_void_p()
        self.release = release
        make(*given, self._as_parameter_)
        self.reference = c_void_p.from_param(self._as_parameter_.value)

    @property
    def address(self) -> int:
        return self._as_parameter_.value or 0

    def __del__(self) -> None:
        if self._as_parameter_:
            self.release(self._as_parameter_)


def new_text(make: Callable[..., None], *given: Any) -> str:
    text = Owned(bindings.names["free"], make, *given)
    return string_at(text._as_parameter_).decode()
