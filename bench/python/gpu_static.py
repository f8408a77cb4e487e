"""Bounds for the GPU's benchmark rows on an H100 SXM, from the default kernels' machine code.

usage: gpu_static.py BUILD NVDISASM [ROWS]

Nothing is timed. A bound says only that no unit of the GPU forbids that speed: it knows nothing of
latency, of the L2 cache, or of a product's start and end. The status is 1 if a row is bound below
its target.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import sass

MULTIPROCESSORS, SCHEDULERS, HERTZ = 132, 4, 1.755e9
READ_BYTES, COPY_BYTES = 3.0e12, 2.7e12  # A second. A copy counts both ways.
PRODUCTS_A_CYCLE = 2048  # Of 16-bit factors, on one multiprocessor.
CUBLAS_SHARE = 0.9  # Of the tensor cores' peak. Published figures are lower.

# The cycles for which an instruction keeps its pipe. Any other takes only its turn to issue.
PIPES = {
    "integer": (
        2,
        "LOP3 SHF PRMT IADD3 VIADD ISETP FSETP SEL FSEL VIMNMX VIMNMX3 VIADDMNMX FMNMX LEA MOV"
        " F2FP I2FP PLOP3 IABS R2P P2R BMSK SGXT HMNMX2 HSETP2 CS2R",
    ),
    "imad": (2, "IMAD IDP"),
    "fma": (1, "IMAD IDP FFMA FMUL FADD"),
    "half": (2, "HFMA2 HMUL2 HADD2"),
    "special": (8, "MUFU F2F I2F F2I POPC FLO BREV"),
    "tensor": (4, "HMMA IMMA"),
}
Cycles = dict[str, float]
Facts = dict[str, Any]


def count(opcodes: Counter[str], names: str) -> int:
    return sum(n for opcode, n in opcodes.items() if opcode.partition(".")[0] in names.split())


def wavefronts(opcode: str) -> float:
    """A warp's turns at shared memory, of 128 bytes each."""
    if found := re.match(r"[HIQ]GMMA\.64x(\d+)x", opcode):
        return int(found[1]) / 16
    if opcode.startswith("LDSM"):
        return 4
    if opcode.partition(".")[0] in ("LDS", "STS", "LDGSTS", "SHFL", "ATOMS", "SYNCS"):
        return 4 if ".128" in opcode else 2 if ".64" in opcode else 1
    return 0


def cycles_of(opcodes: Counter[str], warps: float) -> Cycles:
    """Of one multiprocessor, when so many of its warps each run those instructions."""
    each = {pipe: cost * count(opcodes, names) for pipe, (cost, names) in PIPES.items()}
    cycles = {
        unit: n * warps / SCHEDULERS for unit, n in (each | {"issue": opcodes.total()}).items()
    }
    return cycles | {"shared": warps * sum(wavefronts(name) * n for name, n in opcodes.items())}


def added(*parts: Cycles) -> Cycles:
    return {unit: sum(part.get(unit, 0) for part in parts) for unit in parts[0]}


def steady_loop(turns: list[Counter[str]], wanted: str, unwanted: str = "") -> Counter[str]:
    return next(
        turn
        for turn in turns
        if all(count(turn, names) for names in wanted.split(",")) and not count(turn, unwanted)
    )


def product_bound(label: str, facts: Facts, cubin: dict[str, Any]) -> tuple[Cycles, float, str]:
    """The cycles of one tile of K, the yardstick's, and what was counted."""
    if facts["rare_events"] or facts["interval"] != facts["depth"] and facts["feeders"]:
        sys.exit(f"{label}: its steady loop takes a rare path, or has a loop inside")
    turns = sass.loops(cubin["fpjit_step_0"])
    products = facts["rows"] * facts["columns"] * facts["depth"]
    loop = steady_loop(turns, "HMMA IMMA HGMMA IGMMA QGMMA,BAR SYNCS")
    cycles = added(
        cycles_of(loop, facts["multipliers"]),
        {"shared": facts["conflicts"] + facts["mapped_bytes"] / 128},
    )
    if not facts["feeders"]:
        weights = facts["columns"] * facts["depth"]
        for_a_bit = weights / 8 / READ_BYTES * HERTZ * MULTIPROCESSORS
        cycles["memory"] = facts["b_bits"] * for_a_bit
        return cycles, 16 * for_a_bit, f"{loop.total()} for {count(loop, 'HMMA IMMA')} HMMA"
    feeding = steady_loop(turns, "SYNCS,UTMALDG LDGSTS", "HGMMA IGMMA QGMMA")
    # With two tiles in shared memory, each warp also reads its own 16 lines of the first.
    own_lines = (
        4 * count(loop, "HGMMA IGMMA QGMMA") * facts["multipliers"] * (not facts["has_fragments"])
    )
    cycles = added(cycles, cycles_of(feeding, facts["feeders"]), {"shared": own_lines})
    cycles["tensor"] = products / PRODUCTS_A_CYCLE / (1 if count(loop, "HGMMA") else 2)
    peak = products / PRODUCTS_A_CYCLE / (2 if count(loop, "IGMMA") else 1)
    return cycles, peak / CUBLAS_SHARE, f"{loop.total()}, and {feeding.total()} to feed"


def cast_bound(facts: Facts, cubin: dict[str, Any]) -> tuple[Cycles, float, str]:
    """The cycles of one value, a copy's, and what was counted."""
    steps = [
        (sass.whole_kernel(cubin[f"fpjit_step_{i}"]), size)
        for i, size in enumerate(facts["patches"])
        if size > 1
    ]
    cycles = added(
        *(cycles_of(code, 1 / 32 / size) for code, size in steps), {"shared": facts["conflicts"]}
    )
    copy = facts["bits"] / 8 / COPY_BYTES * HERTZ * MULTIPROCESSORS
    each = sum(code.total() / size for code, size in steps)
    return cycles | {"memory": copy}, copy, f"{each:.1f} a value"


def inspect(build: Path, nvdisasm: Path, label: str) -> tuple[str, bool]:
    emulated = dict(
        line.split("=", 1) for line in (build / "emulator/environment").read_text().splitlines()
    )
    real = {
        "FPJIT_NVRTC": emulated["TEST_NVRTC_REAL"],
        "LD_LIBRARY_PATH": emulated["LD_LIBRARY_PATH"],
    }

    def ask(option: str, settings: dict[str, str]) -> bytes:
        return subprocess.check_output(
            [build / "fpjit-gpu-bench", label, option], env=os.environ | settings
        )

    facts = json.loads(ask("--describe", emulated | {"TEST_DRIVER_GPUS": "90"}))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(ask("--cubin", real))
        cubin = sass.read_kernels(nvdisasm, Path(file.name))
    is_product = label.startswith("gemm")
    cycles, yardstick, counted = (
        product_bound(label, facts, cubin) if is_product else cast_bound(facts, cubin)
    )
    pipe = max(("issue", *PIPES.keys() - {"tensor"}), key=cycles.__getitem__)
    ratios = [
        yardstick / max(cycles.get(unit, 0), 1e-9)
        for unit in (pipe, "shared", "memory" if "memory" in cycles else "tensor")
    ]
    shown = [f"{ratio:6.2f}" if ratio < 100 else " " * 6 for ratio in ratios]
    holds = min(ratios) >= facts["target"]
    line = f"{label:66} {counted:22} {shown[0]} {pipe:8}{shown[1]} {shown[2]}"
    line += f" {facts['target'] or '':6}" + ("" if holds else " BELOW")
    if is_product:
        line += f"\n    by {facts['schedule']}; bank conflicts: "
        line += f"{facts['conflicts']:g} a turn, {facts['last_conflicts']} outside the loop"
    return line, holds


def main(build: str, nvdisasm: str, wanted: str = "") -> int:
    labels = subprocess.check_output([Path(build, "fpjit-gpu-bench")], text=True).splitlines()
    rows = [
        label for label in labels if label.startswith(("gemm", "cast")) and re.search(wanted, label)
    ]
    print("Bounds, not timings: the most that each unit allows, beside cuBLAS or a copy.")
    print(f"{'':66} {'instructions':22} {'by them':15}shared  other target")
    all_hold = bool(rows)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for line, holds in pool.map(
            lambda label: inspect(Path(build), Path(nvdisasm), label), rows
        ):
            print(line, flush=True)
            all_hold = all_hold and holds
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
