"""`./dev bench gpu-static`, on the default kernels and on machine code of a known cost."""

import glob
import os
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench/python"))

import gpu_static
import sass

LISTING = """
/*0000*/ MOV R0, RZ;
.L_top:
/*0010*/ HMMA.16816.F32 R4, R8, R12, R4;
/*0020*/ @P0 BRA `(.L_rare);
/*0030*/ @P1 BRA `(.L_join);
/*0040*/ LDS.128 R8, [R0];
/*0050*/ LOP3.LUT R8, R8, R9, RZ, 0xc0, !PT;
.L_join:
/*0060*/ @P2 BRA `(.L_top);
/*0070*/ EXIT ;
.L_rare:
/*0080*/ PMTRIG 0x1;
/*0090*/ FADD R1, R1, R1;
/*00a0*/ FADD R1, R1, R1;
/*00b0*/ BRA `(.L_join);
"""


def test_a_loop_counts_its_longest_way_but_no_rare_one():
    (turn,) = sass.loops(sass.warm_blocks(LISTING))
    assert turn == {"HMMA.16816.F32": 1, "BRA": 3, "LDS.128": 1, "LOP3.LUT": 1}
    cycles = gpu_static.cycles_of(turn, 8)
    assert [cycles[unit] for unit in ("issue", "integer", "tensor", "shared")] == [12, 4, 8, 32]


def test_no_row_is_bound_below_its_target(capsys):
    (nvdisasm,) = glob.glob(os.environ["TEST_NVDISASM"])
    status = gpu_static.main(os.environ["FPJIT_BUILD"], nvdisasm)
    report = capsys.readouterr().out
    assert status == 0, report
    assert int(re.search(r"bf16 x mxfp4, 16x\S+ +(\d+) for 32 HMMA", report)[1]) <= 500
    assert float(re.search(r"cast bf16 to mxfp4 +([\d.]+) a value", report)[1]) <= 18
    assert report.count("bank conflicts: 0 a turn, 0 outside") == report.count("\ngemm") == 11
