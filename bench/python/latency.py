"""Times warm calls on 16 elements beside numpy.add, and fails if one takes 15 times as long.

After ./dev build: PYTHONPATH=python python3 bench/python/latency.py
"""

import statistics
import sys
import timeit

import numpy as np

import fpjit

TARGET = 15
PAIRS, CALLS = 101, 1000
BASELINE = "np.add(x, x)"
SPECS = ("e4m3", "mxfp4", "e3m1:bias=5,nan=fnuz")
STATEMENTS = ("fpjit.quantize(x, spec)", "fpjit.simulate(x, spec)", "fpjit.dequantize(q)")


def measure(statement, names):
    """The medians of its time and of its ratio to the baseline, which runs just before it."""
    timers = [timeit.Timer(code, globals=names) for code in (BASELINE, statement)]
    pairs = [[timer.timeit(CALLS) / CALLS for timer in timers] for _ in range(PAIRS)]
    return (
        statistics.median(ours for _, ours in pairs),
        statistics.median(ours / baseline for baseline, ours in pairs),
    )


def main():
    x = np.random.default_rng(1).standard_normal(16).astype(np.float32)
    misses = 0
    print(f"{'call':26}{'spec':24}{'us':>6}{'x add':>8}   (target: under {TARGET})")
    for spec in SPECS:
        names = {"np": np, "fpjit": fpjit, "x": x, "spec": spec, "q": fpjit.quantize(x, spec)}
        for statement in STATEMENTS:
            seconds, ratio = measure(statement, names)
            misses += ratio >= TARGET
            verdict = "" if ratio < TARGET else "   missed"
            print(f"{statement:26}{spec:24}{1e6 * seconds:6.2f}{ratio:8.1f}{verdict}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
