"""Calibration beside llm-compressor's GPTQ, and `fpjit rank`, all judged in plain PyTorch.

usage: quality.py PEER_PYTHON [calibration|rank] [MODEL]
"""

import copy
import json
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import fpjit.torch
from fpjit._c import DIRECTORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, CALIBRATION_WINDOWS, JUDGING_WINDOWS = 512, 16, 8
# With the most that each may have of nearest rounding's KL, if the peer has it too.
SPECS = {"nvfp4": 0.27, "int4:block=32,scale=f16": 0.30, "if4": None, "q4_0": None}


def load(name: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def read_windows(name: str) -> tuple[Tensor, Tensor]:
    """Of Python's own reference manual, which every installation has. They do not overlap."""
    text = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    windows = torch.tensor(tokens[: len(tokens) // TOKENS * TOKENS]).view(-1, TOKENS)
    return windows[-CALIBRATION_WINDOWS:], windows[:JUDGING_WINDOWS]


class Judge:
    def __init__(self, original: Any, windows: Tensor) -> None:
        self.windows = windows.split(1)
        self.own = [original(window).logits[0].log_softmax(-1) for window in self.windows]

    def __call__(self, model: Any) -> float:
        total = 0.0
        for window, own in zip(self.windows, self.own, strict=True):
            logs = model(window).logits[0].log_softmax(-1)
            total += float(nn.functional.kl_div(logs, own, reduction="batchmean", log_target=True))
        return total / len(self.windows)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def run_peer(python: str, name: str, spec: str, windows: Tensor, model: Any) -> float:
    """Puts its weights into the model, and returns its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(windows.clone(), Path(folder, "windows.pt"))
        script = Path(__file__).with_name("quality_peer.py")
        done = subprocess.run(
            [python, script, name, spec, folder], capture_output=True, text=True, cwd=folder
        )
        if done.returncode:
            sys.exit(done.stderr)
        found = torch.load(Path(folder, "found.pt"))
    assert not model.load_state_dict(found["weights"], strict=False).unexpected_keys
    return float(found["seconds"])


def compare_calibration(
    python: str, name: str, original: Any, windows: Tensor, judge: Judge
) -> None:
    for spec, most in SPECS.items():
        nearest = judge(fpjit.torch.pack(copy.deepcopy(original), weights=spec, quiet=True))
        model, start = copy.deepcopy(original), time.perf_counter()
        fpjit.torch.pack(model, weights=spec, calibration=windows.split(1), quiet=True)
        seconds, kl = time.perf_counter() - start, judge(model)
        print(
            f"{spec:<26}nearest {nearest:.4f}  calibrated {kl:.4f} in {seconds:.1f} s  "
            f"share {kl / nearest:.3f}, at most {most or 1} {verdict(kl <= (most or 1) * nearest)}",
            flush=True,
        )
        if most and name == MODEL:
            model = copy.deepcopy(original)
            peer_seconds, peer_kl = run_peer(python, name, spec, windows, model), judge(model)
            print(
                f"    llm-compressor {peer_kl:.4f} {verdict(kl <= peer_kl)}, "
                f"in {peer_seconds:.1f} s: {peer_seconds / seconds:.1f} times as long, at least 3 "
                f"{verdict(peer_seconds >= 3 * seconds)}",
                flush=True,
            )


def time_rank(name: str, original: Any, judge: Judge) -> None:
    """With no kernel cached. Its winner is judged again, on text of another kind than its own."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"FPJIT_PYTHON": sys.executable, "FPJIT_CACHE_DIR": folder}
        words = ["rank", name, "--budget", "4.5", "--json", "--out", f"{folder}/winner"]
        words += ["--plot", str(DIRECTORY / "rank.svg")]
        start = time.perf_counter()
        report = json.loads(subprocess.check_output([DIRECTORY / "fpjit", *words], env=environment))
        seconds, kl = time.perf_counter() - start, judge(load(f"{folder}/winner"))
    print(f"rank --budget 4.5: {seconds:.0f} s, at most 600 {verdict(seconds <= 600)}")
    for each in report["finalists"]:
        print("    {bits_per_value:.3f} bits  KL {kl:.4f}  {name}".format_map(each))
    own = {each["name"]: each["kl"] for each in report["finalists"]}
    nearest = judge(fpjit.torch.pack(copy.deepcopy(original), weights="nvfp4", quiet=True))
    pairs = {
        "its own text": (own[report["winner"]], own["nvfp4, nearest"]),
        "the manual": (kl, nearest),
    }
    for text, (best, usual) in pairs.items():
        print(
            f"    on {text}: {report['winner']} {best:.4f}, nearest nvfp4 {usual:.4f}, share "
            f"{best / usual:.3f}, at most 0.2 {verdict(best <= 0.2 * usual)}"
        )


@torch.no_grad()
def main(python: str, part: str = "", name: str = MODEL) -> None:
    if part not in ("", "calibration", "rank"):
        sys.exit(__doc__)
    transformers.logging.disable_progress_bar()
    original, (calibration, judging) = load(name), read_windows(name)
    judge = Judge(original, judging)
    if part != "rank":
        compare_calibration(python, name, original, calibration, judge)
    if part != "calibration":
        time_rank(name, original, judge)


if __name__ == "__main__":
    main(*sys.argv[1:])
