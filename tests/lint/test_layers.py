"""The two linters of layers, on planted faults."""

import subprocess
import sys
from pathlib import Path

import pytest


def objections(linter, root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [sys.executable, Path(__file__).with_name(linter), root]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == bool(done.stderr)
    return done.stderr


@pytest.mark.parametrize(
    ("file", "header", "cause"),
    [
        ("ir/a.c", "codegen/flow.h", "ir may not include codegen"),
        ("runtime/a.c", "codegen/cpu/target.h", "only a back end's own folders"),
        ("runtime/cpu/a.c", "runtime/cuda/gpu.h", "only a back end's own folders"),
        ("runtime/registry.c", "codegen/cuda/target.h", None),
    ],
)
def test_includes(tmp_path, file, header, cause):
    found = objections("includes.py", tmp_path, {file: f'#include "{header}"\n'})
    assert cause in found if cause else found == ""


def test_imports(tmp_path):
    files = {"a.py": "from . import b\n", "b.py": "", "torch/c.py": "from ..a import x\n"}
    assert objections("imports.py", tmp_path, files) == ""
    hidden = {"b.py": "def f():\n    from .a import x\n"}
    assert "a circle of imports" in objections("imports.py", tmp_path, hidden)
    upward = {"b.py": "from .torch.d import y\n"}
    assert "needs PyTorch" in objections("imports.py", tmp_path, upward)
