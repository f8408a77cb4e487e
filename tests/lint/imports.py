"""Fails if Python's modules import each other in a circle, or the core imports fpjit.torch."""

import ast
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "python" / "fpjit"


def imports_of(path: Path) -> set[Path]:
    """Wherever they stand: one inside a function hides a circle, and does not remove it."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            folder = path.parents[node.level - 1]
            for name in [node.module] if node.module else [alias.name for alias in node.names]:
                place = folder.joinpath(*name.split("."))
                found.add(place / "__init__.py" if place.is_dir() else place.with_suffix(".py"))
    return found


def objections(package: Path) -> list[str]:
    graph = {path: imports_of(path) for path in sorted(package.rglob("*.py"))}
    found = [
        f"{path} imports {other}, which needs PyTorch"
        for path, others in graph.items()
        for other in others
        if path.parent == package != other.parent
    ]
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as circle:
        found.append("a circle of imports: " + " <- ".join(path.stem for path in circle.args[1]))
    return found


if __name__ == "__main__":
    sys.exit("\n".join(objections(Path(sys.argv[1]) if sys.argv[1:] else PACKAGE)) or None)
