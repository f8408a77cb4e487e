"""Times our call and a peer's in turns, and prints the ratio of their medians."""

import statistics
import sys
import time

import torch

import fpjit

LEAST_TURNS, MOST_TURNS, SECONDS_A_ROW = 3, 15, 0.4


def read_filter(usage):
    if len(sys.argv) > 2:
        sys.exit(usage)
    return sys.argv[1].lower() if len(sys.argv) == 2 else ""


def each_thread_count():
    """Sets one thread and then all, for both us and PyTorch."""
    for threads in sorted({1, fpjit.get_num_threads()}):
        fpjit.set_num_threads(threads)
        torch.set_num_threads(threads)
        yield threads


def timed(call, seconds):
    start = time.perf_counter()
    result = call()
    seconds.append(time.perf_counter() - start)
    return result


def take_turns(our_call, their_call):
    """Returns the two medians, and the two last results."""
    our_call()  # So that no turn compiles.
    ours, theirs = [], []
    while len(ours) < LEAST_TURNS or (len(ours) < MOST_TURNS and sum(theirs) < SECONDS_A_ROW):
        results = timed(our_call, ours), timed(their_call, theirs)
    return (statistics.median(ours), statistics.median(theirs)), results


def print_heading(title):
    print(
        f"\n{title}\n{'work':<42}{'peer':<30}{'threads':>7}{'ours':>12}{'theirs':>12}{'ratio':>9}"
    )


def print_row(work, peer, threads, ours, theirs):
    print(
        f"{work:<42}{peer:<30}{threads:>7}{1e3 * ours:>9.2f} ms{1e3 * theirs:>9.2f} ms"
        f"{theirs / ours:>8.2f}x",
        flush=True,
    )
