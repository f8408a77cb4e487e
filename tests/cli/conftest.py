import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

BUILD = Path(os.environ["FPJIT_BUILD"])


class Program:
    def __init__(self, name):
        self.path = BUILD / name

    def __call__(self, *words, status=0, **options):
        options.setdefault("text", True)
        done = subprocess.run([self.path, *map(str, words)], capture_output=True, **options)
        assert done.returncode == status, done.stderr
        return done

    def json(self, *words):
        return json.loads(self(*words, "--json").stdout, parse_constant=pytest.fail)

    def peak_kilobytes(self, *words):
        """The high-water mark of its own memory, read while a long report waits in a pipe."""
        with subprocess.Popen([self.path, *words, "--json"], stdout=subprocess.PIPE) as process:
            process.stdout.read(1)
            status = Path(f"/proc/{process.pid}/status").read_text()
            process.stdout.read()
        return int(status.partition("VmHWM:")[2].split()[0])

    def fails(self, *words, saying, status=1, **options):
        """Expects a clear error that leaves the directory as it was."""
        before = snapshot()
        done = self(*words, status=status, **options)
        assert saying in done.stderr
        assert snapshot() == before


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FPJIT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.delenv("FPJIT_LOG", raising=False)


@pytest.fixture
def fpjit():
    return Program("fpjit")


@pytest.fixture
def conform():
    return Program("fpjit-conform")


@pytest.fixture
def demo():
    return Program("fpjit-demo")


@pytest.fixture
def normal():
    generator = np.random.default_rng(1)
    return lambda *shape: generator.standard_normal(shape).astype(np.float32)
