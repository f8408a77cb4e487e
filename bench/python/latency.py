"""Times warm calls on 16 elements beside numpy.add.

usage: latency.py [FILTER]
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


def main(wanted):
    x = np.random.default_rng(1).standard_normal(16).astype(np.float32)
    rows = [
        (call, spec) for spec in SPECS for call in STATEMENTS if wanted.lower() in f"{call} {spec}"
    ]
    if rows:
        print(f"\n{'Warm calls from Python':26}{'spec':24}{'us':>6}{'x add':>8}  must be under")
    for statement, spec in rows:
        names = {"np": np, "fpjit": fpjit, "x": x, "spec": spec, "q": fpjit.quantize(x, spec)}
        seconds, ratio = measure(statement, names)
        verdict = "met" if ratio < TARGET else "MISSED"
        print(f"{statement:26}{spec:24}{1e6 * seconds:6.2f}{ratio:8.1f}  {TARGET} {verdict}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    main(sys.argv[1] if len(sys.argv) == 2 else "")
