"""Fails if a folder of src includes one that comes after it, or a back end that is not its own."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
# Each may also include itself. The last three reach the core only through its public header.
ALLOWED = {
    "base": "",
    "llvm": "",
    "ir": "base",
    "reference": "base ir",
    "codegen": "base ir os",
    "os": "base ir llvm",
    "runtime": "base ir reference llvm codegen os",
    "ops": "base ir reference os runtime",
    "tune": "base ir codegen os runtime ops",
    "files": "base",
    "explore": "base files",
    "cli": "files explore",
}
BACK_ENDS = {"cpu", "cuda"}
REGISTRY = Path("runtime/registry.c")


def objection(file: Path, header: Path) -> str | None:
    own, other = file.parts[0], header.parts[0]
    if other != own and other not in ALLOWED[own].split():
        return f"{own} may not include {other}"
    if BACK_ENDS.intersection(header.parts).difference(file.parts) and file != REGISTRY:
        return "only a back end's own folders and the registry include its headers"
    return None


def main(source: Path) -> None:
    found = [
        f"src/{file}: {header}: {cause}"
        for file in sorted(path.relative_to(source) for path in source.rglob("*.[ch]*"))
        for header in re.findall(r'^#include "(\w+/.*)"', (source / file).read_text(), re.M)
        if (cause := objection(file, Path(header)))
    ]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else SOURCE)
