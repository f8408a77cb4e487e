"""fpjit.torch with the methods of transformers, and with peft."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from architectures import build, inputs_for, run

import fpjit
from fpjit.torch import FakeQuantize, PackedWeight, convert, pack

LLAMA = "LlamaForCausalLM"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    torch.manual_seed(1)
    monkeypatch.chdir(tmp_path)


def load(**options):
    return transformers.AutoModelForCausalLM.from_pretrained("saved", **options)


def specs_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: x.spec for name, x in parameters if isinstance(x, PackedWeight)}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
def test_a_folder_keeps_codes_ties_and_activations(is_tied, shard_size, monkeypatch):
    model = build(LLAMA, tie_word_embeddings=is_tied)
    delayed = FakeQuantize(fpjit.ScalingState("e4m3:round=stochastic"), clip=0.9)
    run(convert(model, weights="mxfp8", activations=delayed).train())
    pack(model.eval(), weights="nvfp4", also=["lm_head", "*.embed_tokens"], skip="*.mlp")
    model.save_pretrained("saved", max_shard_size=shard_size)
    assert not hasattr(model.config, "quantization_config")
    # Nothing may decode a weight, on the way in or after it.
    monkeypatch.setattr("fpjit.torch._codes.Codes.values", None)
    loaded, report = load(output_loading_info=True)
    assert not any(report.values()) and specs_of(loaded) == specs_of(model)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == is_tied
    assert torch.equal(run(loaded), run(model))
    loaded.save_pretrained("saved")
    assert torch.equal(run(load()), run(model))


def test_a_folder_loads_in_another_dtype_or_with_no_head():
    model = pack(build(LLAMA), weights="nvfp4")
    model.save_pretrained("saved")
    base = transformers.AutoModel.from_pretrained("saved", device_map="cpu")
    assert torch.equal(run(base), run(model.model))
    assert torch.equal(run(load(device_map="auto")), run(model))
    with pytest.raises(ValueError, match="packed weights cannot be offloaded"):
        load(device_map={"model": "disk", "lm_head": "cpu"})
    assert model.get_memory_footprint(False) == sum(x.nbytes for x in model.parameters())
    narrow = load(dtype=torch.bfloat16)
    assert {x.dtype for x in narrow.parameters()} == {torch.bfloat16}
    weights = (each.model.layers[0].mlp.up_proj.weight.to_qtensor() for each in (narrow, model))
    assert torch.equal(*map(fpjit.dequantize, weights))


def test_a_model_with_one_packed_part_is_saved_whole():
    model = build("MixtralForCausalLM")
    pack(model.model.layers[0].mlp, weights="mxfp4")
    model.save_pretrained("saved")
    assert len(specs_of(load())) == 2 and torch.equal(run(load()), run(model))


def test_without_fpjit_a_folder_is_an_error_and_importing_it_first_is_enough():
    pack(build("MixtralForCausalLM"), weights="mxfp4").save_pretrained("saved")
    call = "import transformers; transformers.AutoModelForCausalLM.from_pretrained('saved')"
    first = "import sys, fpjit.torch; assert 'transformers' not in sys.modules; "
    children = [
        subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True)
        for code in (call, first + call)
    ]
    printed = [child.communicate()[1] for child in children]
    assert [child.returncode for child in children] == [1, 0], printed
    assert "got fpjit" in printed[0] and "mismatch" in printed[0]


def test_a_damaged_or_newer_folder_is_an_error(tmp_path):
    pack(build(LLAMA), weights="mxfp4").save_pretrained("saved")
    path, start = "saved/model.safetensors", "model.layers.0.mlp.up_proj.weight"
    tensors = {key: x.clone() for key, x in safetensors.torch.load_file(path).items()}
    for lost, kind in [(f"{start}.codes", RuntimeError), (start, ValueError)]:
        safetensors.torch.save_file(
            {k: x for k, x in tensors.items() if not k.startswith(lost)}, path
        )
        with pytest.raises(kind, match=r"conversion|lack its codes"):
            load()
    config = json.loads((tmp_path / "saved/config.json").read_text())
    config["quantization_config"]["version"] = 3
    (tmp_path / "saved/config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="needs a newer fpjit"):
        load()


@pytest.mark.parametrize("also", [(), "lm_head"])
def test_tying_again_changes_nothing(also):
    model = pack(build("GPT2LMHeadModel"), weights="mxfp4", also=also)
    expected = run(model)
    model.tie_weights()
    assert torch.equal(run(model), expected) and ("lm_head.weight" in specs_of(model)) == bool(also)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_resized_head_still_rounds(is_tied):
    plain = build(LLAMA, tie_word_embeddings=is_tied)
    options = {"weights": "int2:block=row", "activations": "e4m3", "also": "lm_head"}
    model = convert(copy.deepcopy(plain), **options)
    for each in (model, plain):
        each.resize_token_embeddings(110)
    plain.load_state_dict(model.state_dict())
    assert torch.equal(run(model), run(convert(plain, **options)))
    with pytest.raises(ValueError, match="cannot be resized: do that before pack"):
        pack(model).resize_token_embeddings(120)


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", **options))


ORDERS = {
    "after convert": lambda model: adapted(convert(model, weights="mxfp4")),
    "after pack": lambda model: adapted(pack(model, weights="mxfp4")),
    "before pack": lambda model: pack(adapted(model), weights="mxfp4"),
}


@pytest.mark.parametrize("name", [LLAMA, "GPT2LMHeadModel", "MixtralForCausalLM"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_train_as_on_the_rounded_floats(order, name):
    base = build(name)
    plain, tokens = copy.deepcopy(base), inputs_for(base)["input_ids"]
    for key, x in pack(copy.deepcopy(base), weights="mxfp4").named_parameters():
        plain.get_parameter(key).data = x.dequantize() if isinstance(x, PackedWeight) else x.data
    model, expected = ORDERS[order](base).eval(), adapted(plain).eval()
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(expected))
    losses = []
    for each in (model, expected):
        trained = [x for key, x in each.named_parameters() if "lora_" in key]
        assert trained and all(x.requires_grad for x in trained)
        optimizer = torch.optim.SGD(trained, lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(each(tokens, labels=tokens).loss)
            losses[-1].backward()
            optimizer.step()
    torch.testing.assert_close(losses[:3], losses[3:], atol=1e-4, rtol=1e-4)
    assert losses[2] < losses[0] - 0.01


def test_an_adapter_is_saved_alone_and_merges_only_into_floats():
    base = pack(build(LLAMA), weights="mxfp4")
    model = adapted(copy.deepcopy(base), init_lora_weights=False, use_dora=True).eval()
    model.save_pretrained("adapter")
    assert torch.equal(run(peft.PeftModel.from_pretrained(base, "adapter")), run(model))
    with pytest.raises(ValueError, match="merging its adapters, and pack that"):
        model.merge_and_unload()
