"""Other packages bring their own LLVM, and two that see each other's symbols crash."""

import pytest
from helpers import run_python

OURS = """
import fpjit
print(fpjit.simulate([0.3], "e3m1:bias={bias}").tolist())
"""
THEIRS = """
import numba, triton
from triton._C.libtriton import llvm
llvm.init_targets()
print(numba.njit(lambda x: x + 1)(2))
"""


@pytest.mark.parametrize("order", ["ours, theirs, ours", "theirs, ours, theirs"])
def test_numba_and_triton_before_and_after_us(order, tmp_path, monkeypatch):
    monkeypatch.setenv("FPJIT_CACHE_DIR", str(tmp_path))
    turns = order.split(", ")
    program = "".join(
        OURS.format(bias=4 + i) if who == "ours" else THEIRS for i, who in enumerate(turns)
    )
    assert run_python(program).split() == ["[0.25]" if who == "ours" else "3" for who in turns]
