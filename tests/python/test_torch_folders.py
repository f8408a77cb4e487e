"""Folders of quantized files in transformers, and packed models as compressed-tensors."""

import os
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from architectures import build, inputs_for, run

import fpjit
from fpjit import _c
from fpjit.torch import FakeQuantize, PackedWeight, convert, pack

LLAMA, MIXTRAL, COMPRESSED = "LlamaForCausalLM", "MixtralForCausalLM", "compressed-tensors"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    torch.manual_seed(1)
    monkeypatch.chdir(tmp_path)


def command(*words):
    subprocess.run([_c.DIRECTORY / "fpjit", *words], check=True, stdout=subprocess.DEVNULL)


def load(name, folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not packed")
        kind = getattr(transformers, name)
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def packed_values(model):
    return sum(x.numel() for x in model.parameters() if isinstance(x, PackedWeight))


def quantized_values(folder):
    found = fpjit.load(folder, library="torch").values()
    return sum(torch.Size(x.shape).numel() for x in found if isinstance(x, fpjit.QTensor))


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        (LLAMA, "q4_0"),
        ("GPT2LMHeadModel", "nvfp4"),
        (MIXTRAL, "mxfp4"),
        (MIXTRAL, "nvfp4"),
        ("Qwen3MoeForCausalLM", "uint4:block=tensor,zeros=yes"),
        ("GptOssForCausalLM", "mxfp4"),
        ("WhisperForConditionalGeneration", "int8:block=row"),
    ],
)
def test_a_quantized_folder_loads_packed(name, spec):
    build(name).save_pretrained("in")
    command("quantize", "in", "out/", "--to", spec, "--shard-size=0.01")
    command("dequantize", "out", "floats/")
    model, floats = load(name, "out"), load(name, "floats")
    assert packed_values(model) == quantized_values("out") > 0
    assert all(torch.equal(x, floats.get_parameter(key)) for key, x in model.named_parameters())
    torch.testing.assert_close(run(model), run(floats), rtol=1e-4, atol=1e-4)

    # What it then saves is a checkpoint to the command line too.
    model.save_pretrained("saved")
    for key, x in fpjit.load("saved", library="torch").items():
        if isinstance(x, fpjit.QTensor):
            assert torch.equal(fpjit.dequantize(x), floats.get_parameter(key))
    assert quantized_values("saved") == quantized_values("out")


def test_ties_vectors_and_activations():
    model = build(LLAMA, tie_word_embeddings=True)
    model.save_pretrained("in")
    command(
        "quantize", "in", "out/", "--to=mxfp8", "--also=*embed*", "--activations=int8:block=row"
    )
    loaded = load(LLAMA, "out")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    pack(model, weights="mxfp8", activations="int8:block=row", also="lm_head")
    assert torch.equal(run(loaded), run(model))
    command("quantize", "in", "all/", "--to=mxfp8", "--also=*")
    assert load(LLAMA, "all", dtype=torch.bfloat16).model.norm.weight.dtype == torch.bfloat16


def test_codes_that_cannot_be_joined_come_as_floats_with_a_warning():
    build(MIXTRAL).save_pretrained("in")
    command("quantize", "in", "out/", "--to=if4")
    command("dequantize", "out", "floats/")
    with pytest.warns(match="13824 quantized values of the files are not packed"):
        model = transformers.MixtralForCausalLM.from_pretrained("out")
    torch.testing.assert_close(run(model), run(load(MIXTRAL, "floats")), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [LLAMA, MIXTRAL])
@pytest.mark.parametrize("spec", ["nvfp4", "int4:block=16,scale=bf16"])
def test_a_calibrated_model_is_written_either_way(name, spec):
    model = build(name, tie_word_embeddings=True)
    pack(model, weights=spec, calibration=[inputs_for(model)], activations="e4m3:block=row")
    model.save_pretrained("out", layout=COMPRESSED, max_shard_size="10KB")
    assert {"config.json", "generation_config.json"} < {*os.listdir("out")}
    assert '"strategy": "token"' in Path("out/config.json").read_text()
    assert name == LLAMA or any(
        ".experts.2.w3.weight_packed" in key for key in fpjit.load("out", library="torch", raw=True)
    )
    command("dequantize", "out", "floats/")
    floats = load(name, "floats")
    assert all(torch.equal(x, floats.get_parameter(key)) for key, x in model.named_parameters())
    if name == LLAMA:
        model.save_pretrained("own")
        fpjit.convert_checkpoint("own", "again", layout=COMPRESSED)
        fpjit.convert_checkpoint("again", "back/")
        torch.testing.assert_close(run(load(name, "back")), run(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("prepare", "saying"),
    [
        (lambda m: m, "for a model with packed weights"),
        (lambda m: pack(m, weights="nf4"), "the nearest that it can is nvfp4"),
        (lambda m: pack(m, weights="nvfp4"), "fpjit quantize --to nvfp4"),
        (lambda m: pack(m, weights="int8:block=row", activations="e5m2"), "but not e5m2"),
        (lambda m: pack(m, weights="mxfp8", activations=FakeQuantize("e4m3", clip=0.9)), "clip"),
        (lambda m: pack(convert(m, weights="e4m3"), skip="*.mlp"), "is converted"),
    ],
)
def test_what_the_layout_cannot_hold_is_refused(prepare, saying):
    with pytest.raises(ValueError, match=saying):
        prepare(build(LLAMA)).save_pretrained("out", layout=COMPRESSED)
    assert not os.listdir()
