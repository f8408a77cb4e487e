"""The process's one context, which holds the threads and the caches."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

from . import _c, _checks

# How many results each cache of the package keeps.
CACHED = 1024
Finder = TypeVar("Finder", bound=Callable[..., Any])
memos: list[Any] = []


def holds_kernels(finder: Finder) -> Finder:
    """Caches a function's results, until forget_kernels."""
    memos.append(lru_cache(CACHED)(finder))
    return cast(Finder, memos[-1])


def forget_kernels() -> None:
    """A kernel keeps the threads and the schedules that it was prepared with."""
    for memo in memos:
        memo.cache_clear()


def create(threads: int) -> _c.Owned:
    return _c.Owned(_c.context_free, _c.context_create, _c.ContextOptions(threads=threads))


# A call keeps its own reference, so another thread may replace this one meanwhile.
current = create(0)


def set_num_threads(n: int) -> None:
    """Sets how many threads later calls use on the CPU. It changes no result."""
    global current
    if _checks.integer(n, "the number of threads", 1) != get_num_threads():
        current = create(n)
        forget_kernels()


def get_num_threads() -> int:
    """At first this is $FPJIT_THREADS, else the number of cores that the process may use."""
    info = _c.ContextInfo()
    _c.context_describe(current, info)
    return int(info.threads)
