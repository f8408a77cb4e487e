"""Runs a bundle's tests and benchmarks on the GPU, within eight minutes, and writes one report.

usage: check.py BUNDLE REPORT [PART[:ROWS]]

Only the parts whose names hold PART run. ROWS picks tests by a pattern, or rows of the benchmark.
The benchmark's tuning table goes beside the report.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bundle import source_digest

CHECKS_SECONDS = 240
TOTAL_SECONDS = 460
SUITES = ("conformance", "shapes", "cuda", "cases", "gemm", "fusion")
SUITES += ("recipes", "cast_options", "scaling", "training", "stochastic")
SUITES += ("accumulators", "recorded", "integers", "narrow", "batches", "schedules", "tuner")
SUITES += ("cores", "instructions", "prepack", "measure")
# Each uses one of the hardware's conversions in another way.
VERIFIED = ("e4m3", "e5m2", "e4m3fnuz", "e3m2", "e2m1", "f16", "bf16")
SANITIZER_REFUSALS = ("Device not supported", "Unable to attach", "terminated before first")


@dataclass
class Part:
    name: str
    command: list[str]
    status: str = "not run"
    output: str = ""
    seconds: float = 0

    def run(self, directory: Path, deadline: float) -> None:
        environment = os.environ | {
            "FPJIT_TEST_DEVICE": "cuda",
            "FPJIT_TEST_DATA": str(directory.parent / "shared" / "data"),
            "FPJIT_CACHE_DIR": str(directory / "cache"),
            "LD_LIBRARY_PATH": os.pathsep.join(
                filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")])
            ),
        }
        start = time.monotonic()
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                self.command,
                cwd=directory,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                self.status = "FAILED" if process.wait(max(deadline - start, 0)) else "passed"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                self.status = "FAILED: out of time"
            log.seek(0)
            self.output = log.read().decode(errors="replace")
        self.seconds = time.monotonic() - start
        if self.name.startswith("sanitizer") and any(r in self.output for r in SANITIZER_REFUSALS):
            self.status = "not run: compute-sanitizer refused the device"
        elif "Tested: 0 " in self.output:
            self.status = "not run: no test matches"
        print(f"{self.name}: {self.status}", file=sys.stderr, flush=True)


def list_checks(rows: str) -> list[Part]:
    parts = [
        Part(f"tests-{suite}", ["./fpjit-tests", "--filter", f"{suite}/{rows or '*'}"])
        for suite in SUITES
    ]
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}/bin")
    for tool, kind, count in [
        ("memcheck", "graphs", 24),
        ("racecheck", "graphs", 12),
        ("racecheck", "gemms", 3),
        ("synccheck", "graphs", 12),
        ("memcheck", "cores", 9),
    ]:
        part = Part(f"sanitizer-{tool}-{kind}", [])
        if sanitizer:
            part.command = [sanitizer, f"--tool={tool}", "--error-exitcode=1"]
            part.command += ["./fpjit-conform", kind, "0", str(count), "cuda"]
        else:
            part.status = "not run: compute-sanitizer is not installed"
        parts.append(part)
    # Every f32, unless this is a trial on the test driver.
    samples = ["--samples=100000"] if "TEST_NVRTC_REAL" in os.environ else []
    return parts + [
        Part(f"verify-{spec}", ["./fpjit", "verify", spec, "--device=cuda", *samples])
        for spec in VERIFIED
    ]


def run_parts(directory: Path, wanted: str, rows: str, table: Path) -> list[Part]:
    start = time.monotonic()
    doctor = Part("doctor", ["./fpjit", "doctor", "--device=cuda"])
    bench = Part("bench", ["./fpjit-gpu-bench", rows, str(table)])
    parts = [*list_checks(rows), bench]
    chosen = [part for part in parts if wanted in part.name]
    if not chosen:
        sys.exit(f"no part has '{wanted}' in its name: {', '.join(p.name for p in parts)}")

    doctor.run(directory, start + CHECKS_SECONDS)
    if doctor.status != "passed":
        return [doctor]
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        checks = [part for part in chosen if part.command and part is not bench]
        list(pool.map(lambda part: part.run(directory, start + CHECKS_SECONDS), checks))
    # Last and alone, so that nothing else is timed with it.
    if bench in chosen:
        bench.run(directory, start + TOTAL_SECONDS)
    return [doctor, *chosen]


def write_report(parts: list[Part], is_stale: bool) -> str:
    lines = ["WARNING: the bundle was built from other sources than these."] if is_stale else []
    lines += [f"{part.name:28} {part.seconds:5.0f} s  {part.status}" for part in parts]
    for part in parts:
        if part.output:
            lines += ["", f"==== {part.name} ====", part.output.rstrip()]
    return "\n".join(lines) + "\n"


def main(bundle: str, report: str, selection: str = "") -> int:
    wanted, _, rows = selection.partition(":")
    table = Path(report).resolve().with_name("gpu-tuning.txt")
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-xzf", bundle, "-C", scratch], check=True)
        directory = Path(scratch) / "fpjit"
        parts = run_parts(directory, wanted, rows, table)
        text = write_report(parts, (directory / "sources.sha256").read_text() != source_digest())
    Path(report).write_text(text)
    print(f"{text}\nThe report is in {report}")
    if any(part.name == "bench" and part.status == "passed" for part in parts):
        print(f"The tuning table is in {table}")
    return int(any(part.status.startswith("FAILED") for part in parts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
