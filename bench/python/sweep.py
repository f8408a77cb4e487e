"""Times `fpjit sweep` on all-MiniLM-L6-v2 from a cold cache, and on ten copies of it.

usage: sweep.py [CHECKPOINT]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import fpjit
from fpjit._c import DIRECTORY

RUNS, COPIES, TARGET_SECONDS = 3, 10, 10


def run(source: Path, cache: Path, report: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident megabytes."""
    command = [str(DIRECTORY / "fpjit"), "sweep", str(source), "--out", str(report)]
    peak = report.with_suffix(".peak")
    start = time.perf_counter()
    subprocess.run(
        ["time", "--format=%M", f"--output={peak}", *command],
        env=os.environ | {"FPJIT_CACHE_DIR": str(cache)},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start, int(peak.read_text()) / 1024


def print_row(label: str, runs: list[tuple[float, float]], target: float | None = None) -> None:
    seconds, megabytes = (statistics.median(column) for column in zip(*runs, strict=True))
    verdict = (
        "" if target is None else f"  under {target} s: {'met' if seconds < target else 'MISSED'}"
    )
    print(f"{label:<32}{seconds:8.2f} s{megabytes:8.0f} MB{verdict}", flush=True)


def largest_disagreement(tensors: dict[str, Any], report: Any) -> float:
    """Of the front's relative errors, against simulate and NumPy in f64."""
    arrays = [tensors[row["name"]] for row in report["tensors"]]
    worst = 0.0
    for row in (row for row in report["candidates"] if row["on_front"]):
        errors = np.concatenate(
            [np.abs(x.astype(np.float64) - fpjit.simulate(x, row["spec"])).ravel() for x in arrays]
        )
        expected = errors.mean(), np.sqrt(np.mean(errors**2)), errors.max()
        found = row["mean_error"], row["rms_error"], row["largest_error"]
        worst = max(worst, *(abs(a / b - 1) for a, b in zip(found, expected, strict=True)))
    return worst


def main(given: str | None = None) -> None:
    model = Path(
        given or hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    )
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        report, warm, copies = scratch / "report.json", scratch / "cache0", scratch / "copies"
        cold = [run(model, scratch / f"cache{i}", report) for i in range(RUNS)]
        print_row("cold cache", cold, TARGET_SECONDS)
        print_row("warm cache", [run(model, warm, report) for _ in range(RUNS)])
        tensors, found = fpjit.load(model), json.loads(report.read_text())
        copies.mkdir()
        for i in range(COPIES):
            shard = copies / f"model-{i + 1}-of-{COPIES}.safetensors"
            fpjit.save(shard, {f"copy{chr(97 + i)}.{key}": x for key, x in tensors.items()})
        print_row(f"{COPIES} times the size, warm cache", [run(copies, warm, report)])
    print(f"{len(found['candidates'])} candidates, {found['values']} values")
    print(f"largest relative difference from NumPy: {largest_disagreement(tensors, found):.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
