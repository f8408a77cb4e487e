"""The command line on whole models of transformers, at a tiny size."""

import shutil
import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from architectures import CONFIGS, build, run
from torch import nn
from transformers.pytorch_utils import Conv1D

import fpjit
from fpjit.torch import PackedWeight, pack

TEXT = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = TEXT | {"intermediate_size": 48, "num_key_value_heads": 2}
MODELS = {
    "GPT2LMHeadModel": TEXT,
    "LlamaForCausalLM": LLAMA,
    "MixtralForCausalLM": LLAMA | {"num_local_experts": 2},
    "BertForMaskedLM": TEXT | {"intermediate_size": 48},
    "MambaForCausalLM": TEXT,
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [16, 32],
        "depths": [1, 1],
    },
}
HEADS = ("lm_head", "cls.", "classifier")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    torch.manual_seed(1)
    monkeypatch.chdir(tmp_path)


def command(*words):
    subprocess.run([fpjit._c.DIRECTORY / "fpjit", *words], check=True, capture_output=True)


def saved(name):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name]))
    for x in model.state_dict().values():
        if x.is_floating_point():
            x.normal_()
    model.save_pretrained("model")
    return model


def with_weights(model, path):
    shutil.copytree("model", "copy")
    shutil.copy(path, "copy/model.safetensors")
    return type(model).from_pretrained("copy")


def rounded_by_hand(model, name, x):
    module = model.get_submodule(name.rpartition(".")[0])
    if x.ndim < 2 or name.startswith(HEADS):
        return x
    if isinstance(module, Conv1D):
        return fpjit.simulate(x.T, "mxfp4").T
    if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d)):
        return fpjit.simulate(x.flatten(1), "mxfp4").view(x.shape)
    return fpjit.simulate(x, "mxfp4") if ".experts." in name else x


@pytest.mark.parametrize("name", MODELS)
def test_with_no_options_the_layers_are_rounded_along_their_inputs(name):
    model = saved(name)
    command("quantize", "model", "q.safetensors", "--to", "mxfp4")
    command("dequantize", "q.safetensors", "out.safetensors")
    found = with_weights(model, "out.safetensors").state_dict()
    for key, x in model.state_dict().items():
        assert torch.equal(found[key], rounded_by_hand(model, key, x)), key


@pytest.mark.parametrize("spec", ["mxfp4", "e4m3"])
@pytest.mark.parametrize(
    "name",
    [name for name in CONFIGS if name[:3] in ("GPT", "Gpt", "Mix", "Mam", "Res", "Wav", "Enc")],
)
def test_pack_takes_what_the_command_does_and_loads_its_file(name, spec):
    model = build(name)
    fpjit.save("plain.safetensors", model.state_dict())
    model.config.save_pretrained(".")
    command("quantize", "plain.safetensors", "q.safetensors", "--to", spec)
    tensors = fpjit.load("q.safetensors", library="torch")
    other = pack(build(name), weights=spec)
    taken = {key for key, x in other.named_parameters() if isinstance(x, PackedWeight)}
    assert taken == {key for key, x in tensors.items() if isinstance(x, fpjit.QTensor)}
    other.load_state_dict(tensors)
    assert torch.equal(run(other), run(pack(model, weights=spec)))


@pytest.mark.parametrize("spec", ["e4m3", "int8:block=row", "mxfp4"])
def test_no_other_loader_takes_codes_for_values(spec):
    model = saved("LlamaForCausalLM")
    command("quantize", "model", "q.safetensors", "--to", spec)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(safetensors.torch.load_file("q.safetensors"), strict=False)
    with pytest.raises(RuntimeError, match="mismatch"):
        with_weights(model, "q.safetensors")
