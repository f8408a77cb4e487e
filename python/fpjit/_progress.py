"""Long calls into C: a line of progress, and Ctrl-C."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def show_progress(text: str) -> None:
    print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def run_interruptibly(work: Callable[[], None], stop: Callable[[], None]) -> None:
    """The work has a thread of its own, since ctypes would swallow Ctrl-C in a callback."""
    with ThreadPoolExecutor(1) as worker:
        try:
            worker.submit(work).result()
        finally:
            stop()
