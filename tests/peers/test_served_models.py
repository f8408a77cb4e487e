"""SmolLM2-135M as we write it, in transformers without fpjit, and in llama.cpp."""

import subprocess
import sys

import llama_cpp
import pytest
import torch
import transformers

import fpjit.torch
from fpjit import _c
from fpjit.models._text import load_model

SPECS = ("nvfp4", "mxfp4", "e4m3:block=row", "int4:block=64,scale=bf16")
WITHOUT_FPJIT = """
import sys, torch, transformers
sys.modules["fpjit"] = None
for folder in sys.argv[1:]:
    loader = transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("The capital of France is Paris, and the", return_tensors="pt").input_ids
    logits = model(tokens).logits.detach()
    weights = {name: x for name, x in model.state_dict().items() if name.endswith(".weight")}
    torch.save((tokens, logits, weights), f"{folder}.pt")
"""


@pytest.fixture(scope="module")
def original():
    return llama_cpp.download("SmolLM2-135M")


def command(*words):
    subprocess.run([_c.DIRECTORY / "fpjit", *words], check=True, stdout=subprocess.DEVNULL)


def divergence(logits, wanted):
    own, true = logits[0].float().log_softmax(-1), wanted[0].log_softmax(-1)
    return (true.exp() * (true - own)).sum(-1).mean()


@torch.no_grad()
def test_transformers_gives_our_logits(original, tmp_path):
    folders = [tmp_path / str(i) for i in range(len(SPECS))]
    for folder, spec in zip(folders, SPECS, strict=True):
        command("quantize", original, folder, "--to", spec, "--layout=compressed-tensors")
    subprocess.run([sys.executable, "-c", WITHOUT_FPJIT, *folders], check=True)
    for folder, spec in zip(folders, SPECS, strict=True):
        tokens, theirs, weights = torch.load(f"{folder}.pt")
        fpjit.convert_checkpoint(folder, f"{folder}-own/")
        model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}-own", dtype="float32")
        assert isinstance(model.model.layers[0].mlp.up_proj.weight, fpjit.torch.PackedWeight)
        ours = model(tokens).logits
        # They round f32 scales to bf16, and then each product.
        slack = 2**-7 if spec == "e4m3:block=row" else 0
        for name, x in model.named_parameters():
            torch.testing.assert_close(weights[name], (x + 0).bfloat16(), rtol=slack, atol=0)
        # The yardstick is what computing in bf16 does to our own model.
        noise = divergence(model.bfloat16()(tokens).logits, ours)
        assert divergence(theirs, ours) < 2 * noise < 0.05


@pytest.fixture(scope="module")
def half(original, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    llama_cpp.write_gguf(original, path)
    return path


@pytest.mark.skipif(not llama_cpp.PROGRAMS.exists(), reason="llama.cpp needs micromamba")
def test_llama_cpp_runs_ours_as_well_as_its_own(half, tmp_path):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    command("quantize", half, ours, "--to=q4_k", "--fallback=q5_0")
    llama_cpp.quantize(half, theirs, "Q4_K_S")
    types = [
        {name: x.spec for name, x in fpjit.load(path).items() if x.ndim > 1 and "blk" in name}
        for path in (ours, theirs)
    ]
    assert types[0] == types[1]
    assert llama_cpp.perplexity(ours, 6) < 1.01 * llama_cpp.perplexity(theirs, 6) < 40


@torch.no_grad()
def test_rank_reads_the_values_of_other_layouts(original, half, tmp_path):
    command(
        "quantize",
        original,
        tmp_path / "ct",
        "--to=int8:block=32,scale=f16",
        "--layout=compressed-tensors",
    )
    command("quantize", half, tmp_path / "q.gguf", "--to=q8_0")
    name = "model.layers.3.self_attn.k_proj.weight"
    wanted = fpjit.dequantize(fpjit.load(tmp_path / "ct", library="torch")[name])
    for path, slack in (("ct", 0), ("q.gguf", 0.01 * wanted.abs().max())):
        model, tokenizer, _ = load_model(tmp_path / path, None)
        assert type(model.get_parameter(name)) is torch.nn.Parameter and tokenizer("a").input_ids
        torch.testing.assert_close(model.get_parameter(name), wanted, rtol=0, atol=slack)
