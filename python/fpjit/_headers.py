"""Turns the C library's public headers into ctypes, so that no struct is ever copied by hand.

It reads the plain C that those headers keep to. fpjit_spec_info becomes SpecInfo, fpjit_quantize
becomes quantize, and FPJIT_CPU becomes CPU. A field that points to a function also names its type,
as in ScalingGroupReduce.
"""

import ctypes
import re
from collections.abc import Callable
from ctypes import CDLL, CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_void_p, sizeof
from typing import Any

IGNORED = re.compile(r'/\*.*?\*/|^#[^\n]*|^extern "C" \{|^\}$|\bconst\b|\bFPJIT_API\b', re.S | re.M)
STATEMENT = re.compile(r"\s*([^;{]*)(?:\{(.*?)\}[^;]*)?;", re.S)
FUNCTION = re.compile(r"(.*?)(?:\(\*(\w+)\)|(\w+))\((.*)\)", re.S)
DECLARATOR = re.compile(r"([*\s]*)(\w*)(?:\[(\d+)\])?")
SCALARS = {
    **{
        name: getattr(ctypes, f"c_{name}")
        for name in ("bool", "char", "int", "float", "double", "size_t")
    },
    **{
        f"{name}_t": getattr(ctypes, f"c_{name}")
        for name in ("int32", "int64", "uint16", "uint32", "uint64")
    },
}

# What turns a call's fpjit_error into an exception.
Failure = Callable[[Any], Exception]


class Sized(Structure):
    """A struct that starts with its own size."""

    def __init__(self, **values: Any) -> None:
        super().__init__(size=sizeof(self), **values)


def class_name(name: str) -> str:
    return name.removeprefix("fpjit_").title().replace("_", "")


class Bindings:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {}
        # An opaque struct is None, as void is. A function's type is already that of a pointer.
        self.types: dict[str, Any] = {"void": None, **SCALARS}
        self.function_types: set[str] = set()

    def pointed(self, base: str, stars: int, is_result: bool = False) -> Any:
        kind = self.types[base]
        if stars and (kind is None or base == "char"):
            # Text that a call makes must keep its address, to be freed.
            kind, stars = c_char_p if kind and not is_result else c_void_p, stars - 1
        for _ in range(stars - (base in self.function_types)):
            kind = POINTER(kind)
        return kind

    def declare(self, text: str, makes_text: bool = False) -> list[tuple[str, Any]]:
        """The name and the type of each thing in a declaration such as `int *a, b`."""
        text = re.sub(r"struct \w+", "void", text.strip())
        base, rest = re.split(r"(?<=\w)\b", text, maxsplit=1)
        found = []
        for declarator in rest.split(","):
            stars, name, length = DECLARATOR.findall(declarator)[0]
            kind = self.pointed(base, stars.count("*"), makes_text and stars.count("*") > 1)
            found.append((name, kind * int(length) if length else kind))
        return found

    def signature(self, result: str, parameters: str) -> list[Any]:
        texts = [result] if parameters == "void" else [result, *parameters.split(",")]
        return [self.declare(text, makes_text=True)[0][1] for text in texts]

    def add_struct(self, name: str, body: str) -> None:
        fields = []
        for text in body.split(";")[:-1]:
            if call := FUNCTION.fullmatch(text):
                kind = CFUNCTYPE(*self.signature(call[1], call[4]))
                self.names[class_name(f"{name}_{call[2]}")] = kind
                fields.append((call[2], kind))
            else:
                fields += self.declare(text)
        base = Sized if fields[0][0] == "size" else Structure
        made = type(class_name(name), (base,), {"_fields_": fields})
        self.types[name] = self.names[class_name(name)] = made

    def add_type(self, text: str, body: str | None) -> None:
        words, call = text.split(), FUNCTION.fullmatch(text)
        if words[0] == "enum" and body:
            self.types[words[1]] = c_int
            self.names |= {name: int(n) for name, n in re.findall(r"FPJIT_(\w+) = (\d+)", body)}
        elif body:
            self.add_struct(words[1], body)
        elif call:
            kind = CFUNCTYPE(*self.signature(call[1], call[4]))
            self.types[call[3]] = self.names[class_name(call[3])] = kind
            self.function_types.add(call[3])
        elif words[0] == "struct":
            self.types[words[1]] = None
        else:
            self.types |= self.declare(text)

    def add_call(self, call: re.Match[str], library: CDLL, failure: Failure) -> None:
        function, new_error = library[call[3]], self.names.get("Error", Any)
        function.restype, *parameters = self.signature(call[1], call[4])
        function.argtypes = parameters

        def checked(*arguments: Any) -> None:
            error = new_error()
            if function(*arguments, error):
                raise failure(error)

        can_fail = call[1].strip() == "fpjit_status"
        self.names[call[3].removeprefix("fpjit_")] = checked if can_fail else function

    def add_header(self, text: str, library: CDLL, failure: Failure) -> None:
        """A call that returns a status becomes a function that takes no error, and raises."""
        for statement, body in STATEMENT.findall(IGNORED.sub("", text)):
            if statement.startswith("typedef"):
                self.add_type(statement.removeprefix("typedef").strip(), body)
            elif call := FUNCTION.fullmatch(statement):
                self.add_call(call, library, failure)
            else:
                raise ImportError(f"cannot read this in a header of fpjit: {statement}")
