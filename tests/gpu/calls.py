"""What the calls of `./dev gpu` run. A job is one process, and so one CUDA context."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

IS_TRIAL = "TEST_NVRTC_REAL" in os.environ
MOST_JOBS = 16

# The most telling come first: what no emulation can vouch for, and then the widest nets.
SUITES = ("instructions", "mma", "cuda", "cases", "gemm", "prepack", "conformance", "integers")
SUITES += ("narrow", "shapes", "fusion", "recipes", "accumulators", "recorded", "stochastic")
SUITES += (
    "cast_options",
    "scaling",
    "training",
    "batches",
    "windows",
    "schedules",
    "tuner",
    "measure",
)
# Each uses one of the hardware's conversions in another way.
VERIFIED = ("e4m3", "e5m2", "e4m3fnuz", "e3m2", "e2m1", "f16", "bf16")
# The reference takes nearly three minutes of a core for all 2^32.
SAMPLES = 100_000 if IS_TRIAL else 2**27
SANITIZED = (
    ("memcheck", "mma", 9),
    ("memcheck", "graphs", 24),
    ("racecheck", "graphs", 12),
    ("racecheck", "gemms", 3),
    ("synccheck", "graphs", 12),
)
PEERS = Path(__file__).resolve().parents[2] / "bench/python/gpu_peers.py"
TORCH_CHECKS = Path(__file__).with_name("torch_checks.py")


@dataclass
class Job:
    name: str
    command: list[str]
    status: str = "not begun"
    output: str = ""
    seconds: float = 0
    compile_seconds: float = 0


@dataclass
class Part:
    name: str
    jobs: list[Job] = field(default_factory=list)
    absence: str = ""  # Why it has no jobs.


@dataclass
class Call:
    list_parts: Callable[[Path, str], list[Part]]
    most_jobs: int
    job_seconds: float  # So that one hang does not use up the call.


def environment_in(directory: Path) -> dict[str, str]:
    """PyTorch's wheels bring cuBLAS and NVRTC in folders that the loader does not search."""
    packages = filter(None, (find_spec(name) for name in ("nvidia", "torch")))
    roots = [Path(root) for spec in packages for root in spec.submodule_search_locations or ()]
    found = [
        path
        for root in roots
        for name in ("cublas", "nvrtc")
        for path in root.glob(f"**/lib/lib{name}.so.*")
    ]
    folders = [directory, os.getenv("LD_LIBRARY_PATH"), *dict.fromkeys(p.parent for p in found)]
    return os.environ | {
        "FPJIT_TEST_DEVICE": "cuda",
        "FPJIT_TEST_DATA": str(directory.parent / "shared" / "data"),
        "FPJIT_CACHE_DIR": str(directory / "cache"),
        "FPJIT_BUILD": str(directory),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, folders))),
    }


def listing(directory: Path, *command: str) -> str:
    environment = os.environ | {"LD_LIBRARY_PATH": str(directory)}
    return subprocess.check_output(command, cwd=directory, env=environment, encoding="utf-8")


def list_tests(directory: Path, rows: str) -> list[Part]:
    tree = listing(directory, "./fpjit-tests", "--list", "--ascii")
    parts = []
    for suite in SUITES:
        branch = re.search(rf"^{suite}: .*\n((?:\W.*\n)+)", tree, re.MULTILINE)
        names = [name for name in re.findall(r"\w+", branch[1]) if re.search(rows, name)]
        jobs = [Job(name, ["./fpjit-tests", f"--filter={suite}/{name}"]) for name in names]
        parts.append(Part(f"tests-{suite}", jobs, "no test matches"))
    return parts


def list_checks(directory: Path, rows: str) -> list[Part]:
    parts = list_tests(directory, rows)
    for spec in VERIFIED:
        command = ["./fpjit", "verify", spec, "--device=cuda", f"--samples={SAMPLES}"]
        parts.append(Part(f"verify-{spec}", [Job(spec, command)]))
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}/bin")
    for tool, kind, count in SANITIZED:
        command = [sanitizer, f"--tool={tool}", "--error-exitcode=1"]
        command += ["./fpjit-conform", kind, "0", str(count), "cuda"]
        jobs = [Job(kind, command)] if sanitizer else []
        parts.append(Part(f"sanitizer-{tool}-{kind}", jobs, "compute-sanitizer is not installed"))
    return parts


def list_python(directory: Path, rows: str) -> list[Part]:
    if not find_spec("torch"):
        return [Part("python", [], "PyTorch is not installed")]
    names = re.findall(r"^class (\w+)\(Check\)", TORCH_CHECKS.read_text(), re.MULTILINE)
    jobs = [Job(name, [sys.executable, "-B", str(TORCH_CHECKS), name]) for name in names]
    return [Part("python", [job for job in jobs if re.search(rows, job.name)], "no class matches")]


def list_rows(directory: Path, rows: str) -> list[Part]:
    labels = listing(directory, "./fpjit-gpu-bench").splitlines()
    jobs = [
        Job(label, ["./fpjit-gpu-bench", label, f"winner-{number:02}.txt"])
        for number, label in enumerate(labels)
        if re.search(rows, label)
    ]
    return [Part("bench", jobs, "no row matches")]


def list_peers(directory: Path, rows: str) -> list[Part]:
    if not find_spec("torch"):
        return [Part("peers", [], "PyTorch is not installed")]
    command = [sys.executable, "-B", str(PEERS)]
    labels = [
        label for label in listing(directory, *command).splitlines() if re.search(rows, label)
    ]
    return [Part("peers", [Job(label, [*command, label]) for label in labels], "no row matches")]


# A benchmark's rows go one at a time, so that nothing else is timed with them.
CALLS = {
    "checks": Call(list_checks, MOST_JOBS, 300),
    "python": Call(list_python, MOST_JOBS, 300),
    "bench": Call(list_rows, 1, 60),
    "peers": Call(list_peers, 1, 120),
}
