"""The manual's examples that are neither C nor doctests, by the language of their fence."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import fpjit

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "cache" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\S+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
WEIGHTS = np.random.default_rng(1).standard_normal((32, 64), np.float32)


def blocks(language):
    found = [
        text for page in PAGES for name, text in FENCE.findall(page.read_text()) if name == language
    ]
    assert found
    return found


def lines(language):
    return [line for text in blocks(language) for line in text.splitlines()]


def block_with(language, words):
    (text,) = (text for text in blocks(language) if words in text)
    return text


def command(*words):
    program = Path(os.environ["FPJIT_BUILD"]) / "fpjit"
    done = subprocess.run([program, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_fence_has_a_language_that_is_tested():
    found = {name for page in PAGES for name, _ in FENCE.findall(page.read_text())}
    ours = {"fpir", "spec", "schedule", "tuning", "scaling"}
    assert found == {"c", "pycon", "python", "sh", "json"} | ours
    assert (len(blocks("python")), len(blocks("json"))) == (3, 2)


def test_commands():
    Path("all-MiniLM-L6-v2").mkdir()
    for folder in (".", "all-MiniLM-L6-v2"):
        save_file({"encoder.layer.0.output.dense.weight": WEIGHTS}, f"{folder}/model.safetensors")
    Path("layer.fpir").write_text("%x = input f32; %w = input mxfp4; %y = gemm %x, %w.T; output %y")
    # The others are ./dev's own, which run these tests.
    ours = [line.removeprefix("build/") for line in lines("sh") if not line.startswith("./dev")]
    for line in dict.fromkeys(ours):
        program, *words = shlex.split(line, comments=True)
        assert program == "fpjit" and command(*words)
    written = {"front.svg", "mxfp4.svg", "plan.json", "small.safetensors", "kernels.o"}
    assert written <= set(os.listdir())


def test_the_readmes_python():
    names = {"fpjit": fpjit, "weights": WEIGHTS, "activations": np.eye(64, dtype=np.float32)}
    exec(block_with("python", "activations"), names)
    np.testing.assert_array_equal(names["y"], fpjit.dequantize(names["q"]).T)


def test_files_from_python():
    np.save("raw.npy", np.ones(2, ml_dtypes.bfloat16))
    names = {"fpjit": fpjit, "w": WEIGHTS, "ids": np.arange(3)}
    text = block_with("python", "fpjit.save")
    # PyTorch cannot hold the memory of an emulated GPU.
    exec(text.replace('device="cuda"', 'device="cpu"'), names)
    assert names["tensors"]["ids"].tolist() == [0, 1, 2]
    assert names["tensors"]["w"].spec == fpjit.Spec("nvfp4")


def test_a_state_with_a_group():
    store = torch.distributed.FileStore("store")
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        names = {"fpjit": fpjit, "torch": torch}
        exec(block_with("python", "ScalingState"), names)
        assert fpjit.dequantize(names["state"].quantize(torch.tensor([3.0]))).tolist() == [3]
    finally:
        torch.distributed.destroy_process_group()


def test_a_plan():
    Path("plan.json").write_text(block_with("json", "fpjit_plan"))
    save_file({"wte.weight": WEIGHTS, "ln.bias": WEIGHTS[0]}, "in.safetensors")
    command("quantize", "in.safetensors", "out.safetensors", "--plan", "plan.json")
    loaded = fpjit.load("out.safetensors")
    assert loaded["wte.weight"].spec.bits == 5 and loaded["ln.bias"].dtype == np.float32


def test_the_record_of_a_quantized_tensor():
    fpjit.save("q.safetensors", {"fc.weight": fpjit.quantize(np.zeros((64, 768), "f2"), "mxfp4")})
    contents = Path("q.safetensors").read_bytes()
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    shown = json.loads(block_with("json", '"scales"'))
    assert json.loads(header["__metadata__"]["fpjit.tensors"]) == shown


@pytest.mark.parametrize("program", blocks("fpir"))
def test_programs(program):
    if "output" not in program:
        program += (
            f"%x = input f32; %q = cast %x to {re.search('format (.+)', program)[1]}; output %q"
        )
    Path("p.fpir").write_text(program)
    assert "define" in command("emit", "p.fpir")


@pytest.mark.parametrize("spec", lines("spec"))
def test_specs(spec):
    assert np.mean((fpjit.simulate(WEIGHTS, spec, seed=1) - WEIGHTS) ** 2) < 0.1


@pytest.mark.parametrize("schedule", lines("schedule"))
def test_schedules(schedule):
    Path("p.fpir").write_text("%a = input f32\n%b = input f32\n%c = gemm %a, %b\noutput %c")
    assert "define" in command("emit", "p.fpir", "--target=x86-64-v3", "--schedule", schedule)


def test_a_tuning_table():
    (table,) = blocks("tuning")
    Path("table.txt").write_text(table)
    assert table in command("tune", "--clear", "--import", "table.txt", "--export", "-")


def test_a_saved_state():
    (text,) = blocks("scaling")
    assert fpjit.ScalingState.restore(text).save() == text


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )
