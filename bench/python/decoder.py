"""examples/decoder beside llama.cpp on SmolLM2-360M, and its start from an exported bundle.

usage: decoder.py FOLDER_OF_LLAMA_BENCH

Both read the same Q4_0 file, round activations to 8 bits in blocks of 32, and keep an f16 cache.
They take turns, and each figure is a median.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp

from fpjit import _c

ROOT = Path(__file__).parents[2]
DECODER = _c.DIRECTORY / "example-decoder"
NARROW = ("--activations", "int8:block=32", "--cache", "f16")
PROMPT, GENERATED, ROUNDS = 256, 128, 5


def run(*words: object, threads: int = 0) -> subprocess.CompletedProcess[str]:
    own = {"FPJIT_THREADS": str(threads)} if threads else {}
    return subprocess.run(
        list(map(str, words)), check=True, capture_output=True, text=True, env=os.environ | own
    )


def our_rates(threads: int, *model: object) -> list[float]:
    """Tokens a second: of a prompt, and then generated from an empty cache, as llama-bench does."""
    rates = []
    for tokens, wanted, word in ((PROMPT, 1, "read"), (1, GENERATED + 1, "generated")):
        prompt = range(1000, 1000 + tokens)
        done = run(DECODER, *model, *prompt, *NARROW, "--generate", wanted, threads=threads)
        rates.append(float(re.findall(rf"([\d.]+) {word}", done.stderr)[0]))
    return rates


def their_rates(threads: int, programs: Path, model: str) -> list[float]:
    sizes = ("-p", PROMPT, "-n", GENERATED, "-r", 1, "-fa", 1)
    done = run(programs / "llama-bench", "-m", model, "-t", threads, *sizes, "-o", "json")
    return [each["avg_ts"] for each in json.loads(done.stdout)]


def compare(threads: int, programs: Path) -> None:
    rounds = [
        their_rates(threads, programs, "q4_0.gguf")
        + our_rates(threads, "q4_0.gguf")
        + our_rates(threads, "if4", "--head", "q8_0")
        for _ in range(ROUNDS)
    ]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    rows = (("Q4_0, prompt", 2, 3), ("Q4_0, generation", 3, 1.5), ("if4, generation", 5, 1))
    for title, place, target in rows:
        ours, theirs = medians[place], medians[place % 2]
        verdict = "met" if ours / theirs >= target else "MISSED"
        figures = f"{ours:7.1f} {theirs:9.1f} {ours / theirs:6.2f} x {target:6} {verdict}"
        print(f"{title:20} {threads:7} {figures}", flush=True)


def time_first_token() -> None:
    """From the start of the process, in a folder that has only the two libraries."""
    facts = json.loads(run(_c.DIRECTORY / "fpjit", "doctor", "--json").stdout)
    target = facts["cpu"]["detail"].partition(",")[0]
    words = ("q4_0.gguf", 504, 3575, 282, 4649, 314, *NARROW, "--generate", 1)
    expected = run(DECODER, *words, "--export", target).stdout
    libraries = [shutil.copy(_c.DIRECTORY / f"libfpjit{end}.so.0", ".") for end in ("-files", "")]
    flags = ("-O2", "-I.", f"-I{ROOT}/include", '-DKERNELS_HEADER="kernels.h"')
    sources = (*ROOT.glob("examples/decoder/*.c"), "kernels.o")
    run("cc", *flags, *sources, *libraries, "-lm", "-Wl,-rpath,$ORIGIN", "-o", "exported")
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        printed = run("./exported", *words).stdout
        times.append(time.perf_counter() - start)
        if printed != expected:
            sys.exit("the exported decoder gave another token")
    seconds, kilobytes = statistics.median(times), Path("kernels.o").stat().st_size / 1000
    verdict = "met" if seconds < 0.5 else "MISSED"
    print(f"first token, from {kilobytes:.0f} kB of kernels: {seconds:.2f} s, of 0.5: {verdict}")


def main(programs: Path) -> None:
    folder = llama_cpp.download("SmolLM2-360M")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        llama_cpp.write_gguf(folder, "f16.gguf")
        run(programs / "llama-quantize", "f16.gguf", "q4_0.gguf", "Q4_0")
        run(_c.DIRECTORY / "fpjit", "quantize", folder, "if4/", "--to", "if4")
        print(f"{'tokens a second':20} threads   fpjit llama.cpp    ratio target")
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            compare(threads, programs)
        time_first_token()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
