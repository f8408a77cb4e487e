"""fpjit.torch on whole models of transformers."""

import copy

import pytest
import torch
from architectures import CONFIGS, build, run

import fpjit
from fpjit.torch import PackedWeight, convert, pack


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)
    with torch.no_grad():
        yield


def packed_names(model):
    return [name for name, x in model.named_parameters() if isinstance(x, PackedWeight)]


@pytest.mark.parametrize("name", CONFIGS)
def test_each_weight_is_rounded_packed_saved_and_loaded(name, tmp_path):
    model = build(name)
    plain, packed = run(model), pack(copy.deepcopy(model), weights="mxfp4")
    chosen = packed_names(packed)
    assert chosen
    for key in chosen:
        convert(model, weights={key: "int2"})
        assert not torch.allclose(run(model), plain, rtol=1e-6, atol=1e-7), key
        convert(model, weights={key: None})
    assert torch.equal(run(model), plain)

    found = run(packed)
    torch.testing.assert_close(found, run(convert(model, weights="mxfp4")), atol=1e-4, rtol=1e-4)
    packed.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and packed_names(loaded) == chosen
    assert torch.equal(run(loaded), found)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name[:4] not in ("XLNe", "Enco")])
@pytest.mark.filterwarnings("error:.*is no product")
def test_each_layer_rounds_its_activations(name):
    model = build(name)
    chosen = packed_names(pack(copy.deepcopy(model), weights="mxfp4"))
    convert(model, weights="mxfp4", activations=fpjit.ScalingState("e8m10"))
    packed = pack(copy.deepcopy(model))
    torch.testing.assert_close(run(packed), run(model), atol=1e-2, rtol=1e-2)
    quantizers = {key: m for key, m in model.named_modules() if key.endswith("activations")}
    assert len(quantizers) == len(chosen)
    for quantizer in quantizers.values():
        quantizer.train()
    run(model)
    assert [key for key, quantizer in quantizers.items() if not quantizer.scaling.count] == []


@pytest.mark.parametrize("way", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", ["MixtralForCausalLM", "Qwen3MoeForCausalLM", "GptOssForCausalLM"])
@pytest.mark.parametrize("spec", ["int2:block=row", "nvfp4", "e4m3:block=20x20"])
def test_experts_are_rounded_however_they_run(name, way, spec):
    model = build(name)
    model.set_experts_implementation(way)
    expected, plain = copy.deepcopy(model), run(model)
    plan = {
        key: spec for key, _ in model.named_parameters() if key.endswith(("up_proj", "down_proj"))
    }
    for x in map(expected.get_parameter, plan):
        x.copy_(
            fpjit.simulate(x.mT, spec).mT if name.startswith("Gpt") else fpjit.simulate(x, spec)
        )
    assert not torch.allclose(run(expected), plain, atol=1e-4)
    for change in (convert, pack):
        torch.testing.assert_close(run(change(model, weights=plan)), run(expected))
    assert packed_names(model) == list(plan)


@pytest.mark.parametrize(
    "name", ["Mamba2ForCausalLM", "BertForMaskedLM", "T5ForConditionalGeneration"]
)
def test_heads_embeddings_and_vectors_can_be_packed_too(name, tmp_path):
    model = convert(build(name), weights="int8:block=16", also="*")
    expected = run(model)
    assert len(packed_names(pack(model))) == len(list(model.parameters()))
    torch.testing.assert_close(run(model), expected, atol=1e-4, rtol=1e-4)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(type(model).from_pretrained(tmp_path)), run(model))


def test_a_sweeps_plan_gives_gpt2_what_its_spec_does():
    model = build("GPT2LMHeadModel")
    planned = pack(copy.deepcopy(model), weights=fpjit.sweep(model, ["mxfp4"]).plan(5))
    assert torch.equal(run(planned), run(pack(model, weights="mxfp4")))
