"""Prints the C interface, a fact a line: prototypes, fields with their offsets, and constants.

After adding to a header, append the new lines to interface.txt. Never change or remove one.
Programs leave anything in padding, so no field may move into it, and new fields should leave none.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from pycparser import CParser, c_ast
from pycparser.c_generator import CGenerator

INCLUDE = Path(__file__).resolve().parents[2] / "include"
STANDARD_TYPES = ("bool", "size_t", "int32_t", "int64_t", "uint16_t", "uint32_t", "uint64_t")
FIXED_MACROS = ("FPJIT_WHOLE", "FPJIT_SWEEP_TOTAL", "FPJIT_SWEEP_KEEP")


def parse_headers() -> list[c_ast.Node]:
    text = "\n".join(path.read_text() for path in sorted(INCLUDE.glob("*.h")))
    text = re.sub(r"^#include.*|^#define FPJIT_API.*", "", text, flags=re.MULTILINE)
    plain = subprocess.check_output(["cpp", "-P", "-DFPJIT_API="], input=text, text=True)
    standard = "".join(f"typedef int {name};" for name in STANDARD_TYPES)
    return CParser().parse(standard + plain).ext[len(STANDARD_TYPES) :]


def forget_names(node: c_ast.Node) -> c_ast.Node:
    if isinstance(node, c_ast.TypeDecl):
        node.declname = None
    for _, child in node.children():
        forget_names(child)
    return node


def facts_of(node: c_ast.Node) -> list[tuple[str, str | None]]:
    """Each with the C expression of its number, if it has one."""
    inner = node.type.type
    if isinstance(inner, c_ast.Enum):
        return [(f"constant {e.name}", e.name) for e in inner.values.enumerators]
    if not (isinstance(inner, c_ast.Struct) and inner.decls):
        return [(f"declared {node.name}: {CGenerator().visit(forget_names(node.type))}", None)]
    facts: list[tuple[str, str | None]] = [
        (
            f"field {node.name}.{field.name}: {CGenerator().visit(forget_names(field.type))} at",
            f"offsetof({node.name}, {field.name})",
        )
        for field in inner.decls
    ]
    # Only a struct that states its size can grow.
    if inner.decls[0].name != "size":
        return [*facts, (f"size {node.name}", f"sizeof({node.name})")]
    starts = [f"offsetof({node.name}, {field.name})" for field in inner.decls]
    ends = [
        f"{at} + sizeof((({node.name} *)0)->{f.name})"
        for at, f in zip(starts, inner.decls, strict=True)
    ]
    gaps = zip(inner.decls, ends, [*starts[1:], f"sizeof({node.name})"], strict=True)
    return facts + [
        (f"padding after {node.name}.{f.name}", f"({to} - ({end}))") for f, end, to in gaps
    ]


def current_interface() -> list[str]:
    facts = [fact for node in parse_headers() for fact in facts_of(node)]
    facts += [(f"constant {name}", name) for name in FIXED_MACROS]
    source = [f'#include "{path}"' for path in INCLUDE.glob("*.h")]
    source += ["#include <stdio.h>", "int main(void) {"]
    for words, number in facts:
        call = f'printf("{words} %lld\\n", (long long){number});' if number else f'puts("{words}");'
        source.append(call)
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "facts")
        subprocess.run(
            ["cc", "-xc", "-", "-o", program],
            input="\n".join([*source, "}"]),
            text=True,
            check=True,
        )
        lines = subprocess.check_output([program], text=True).splitlines()
    return [line for line in lines if not re.fullmatch("padding .* 0", line)]


if __name__ == "__main__":
    print(*current_interface(), sep="\n")
