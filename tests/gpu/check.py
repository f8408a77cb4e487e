"""Runs a bundle's checks, Python tests and benchmarks on the GPU, and writes one report.

usage: check.py BUNDLE REPORT [NAME[:ROWS]]

NAME is a call (checks, python, bench or peers), or is in the names of the parts to run. ROWS is a
regular expression for tests or rows. Each call ends within $FPJIT_GPU_SECONDS. The report and the
tuning table beside it are written again after each job.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bundle import source_digest
from calls import CALLS, IS_TRIAL, Call, Job, Part, environment_in

# An emulated GPU is this much slower, at the least.
PATIENCE = 100 if IS_TRIAL else 1
CALL_SECONDS = float(os.getenv("FPJIT_GPU_SECONDS", 450 * PATIENCE))
SANITIZER_REFUSALS = ("Device not supported", "Unable to attach", "terminated before first")
REFUSED = "not run: compute-sanitizer refused the device"


def run_job(job: Job, directory: Path, environment: dict[str, str], seconds: float) -> None:
    start = time.monotonic()
    with tempfile.TemporaryFile() as log, tempfile.NamedTemporaryFile("r") as times:
        process = subprocess.Popen(
            job.command,
            cwd=directory,
            env=environment | {"TEST_NVRTC_TIMES": times.name},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            job.status = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            job.status = "FAILED: out of time"
        log.seek(0)
        job.output = log.read().decode(errors="replace")
        job.compile_seconds = sum(map(float, times))
    job.seconds = time.monotonic() - start
    if "sanitizer" in job.command[0] and any(words in job.output for words in SANITIZER_REFUSALS):
        job.status = REFUSED


def status_line(part: Part) -> str:
    counts = Counter(job.status for job in part.jobs)
    status = ", ".join(f"{count} {status}" for status, count in counts.items())
    line = f"{part.name:28} {sum(job.seconds for job in part.jobs):5.0f} s"
    if IS_TRIAL:
        compiles = [job.compile_seconds for job in part.jobs] or [0]
        line += f" (NVRTC {sum(compiles):4.0f} s, at most {max(compiles):3.0f} s in a job)"
    return f"{line}  {status or 'not run: ' + part.absence}"


def details(part: Part) -> list[str]:
    """Each line that passing jobs repeat is given once."""
    lines, seen = [], set()
    for job in part.jobs:
        if job.status == "passed":
            lines += [line for line in job.output.splitlines() if line not in seen]
            seen.update(lines)
        else:
            lines += [f"---- {job.name}: {job.status}", *job.output.splitlines()]
    return ["", f"==== {part.name} ====", *lines] if lines else []


class Session:
    def __init__(self, directory: Path, report: Path) -> None:
        self.directory, self.environment = directory, environment_in(directory)
        self.report, self.table = report, report.with_name("gpu-tuning.txt")
        self.is_stale = (directory / "sources.sha256").read_text() != source_digest()
        self.parts: list[Part] = []
        self.lock = threading.Lock()

    def save(self) -> None:
        warning = "WARNING: the bundle was built from other sources than these."
        with self.lock:
            lines = [warning] * self.is_stale + [status_line(part) for part in self.parts]
            lines += [line for part in self.parts for line in details(part)]
            self.report.write_text("\n".join(lines) + "\n")
            tables = [path.read_text() for path in sorted(self.directory.glob("winner-*.txt"))]
            if tables:
                entries = dict.fromkeys("".join(tables).splitlines(keepends=True))
                self.table.write_text("".join(entries))

    def run(self, call: Call, parts: list[Part], deadline: float) -> None:
        def run_in_time(job: Job) -> None:
            seconds = min(deadline - time.monotonic(), call.job_seconds * PATIENCE)
            if seconds > 0:
                run_job(job, self.directory, self.environment, seconds)
                self.save()

        with ThreadPoolExecutor(min(call.most_jobs, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(run_in_time, [job for part in parts for job in part.jobs]))


def choose(directory: Path, wanted: str, rows: str) -> dict[str, list[Part]]:
    listed = {name: call.list_parts(directory, rows) for name, call in CALLS.items()}
    chosen = {
        name: [part for part in parts if wanted == name or wanted in part.name]
        for name, parts in listed.items()
    }
    if not any(chosen.values()):
        names = [*CALLS, *(part.name for part in listed["checks"])]
        sys.exit(f"no call or part has '{wanted}' in its name: {', '.join(names)}")
    return chosen


def main(bundle: str, report: str, selection: str = "") -> int:
    wanted, _, rows = selection.partition(":")
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-xzf", bundle, "-C", scratch], check=True)
        session = Session(Path(scratch) / "fpjit", Path(report).resolve())
        chosen = choose(session.directory, wanted, rows)
        doctor = Job("doctor", ["./fpjit", "doctor", "--device=cuda"])
        session.parts = [Part("doctor", [doctor]), *sum(chosen.values(), [])]
        run_job(doctor, session.directory, session.environment, 60 * PATIENCE)
        session.save()
        for name, parts in chosen.items():
            if parts and doctor.status == "passed":
                session.run(CALLS[name], parts, start + CALL_SECONDS)
                start = time.monotonic()
        has_winners = any(session.directory.glob("winner-*.txt"))
    print(f"{session.report.read_text()}\nThe report is in {report}")
    if has_winners:
        print(f"The tuning table is in {session.table}")
    jobs = [job for part in session.parts for job in part.jobs]
    return int(any(job.status not in ("passed", REFUSED) for job in jobs))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
