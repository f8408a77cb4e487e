"""Hands the process over to the fpjit command, which is a C program inside the package."""

import os
import signal
import sys

from ._c import DIRECTORY


def main() -> None:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("FPJIT_PYTHON", sys.executable)
    os.execv(DIRECTORY / "fpjit", ["fpjit", *sys.argv[1:]])


if __name__ == "__main__":
    main()
