"""calibration= for convert and pack."""

import copy
import threading
import warnings

import pytest
import torch
from architectures import build, inputs_for, run
from torch import nn

import fpjit
from fpjit.torch import FakeQuantize, PackedWeight, convert, pack
from fpjit.torch._moments import each_feedback
from fpjit.torch._selection import find_weights

SPEC = "int3:block=16,scale=f16"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def related(count, width=32):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(0))
    return torch.randn(count, width) @ (mixing * torch.logspace(0, -2, width)[:, None])


def network():
    return nn.Sequential(nn.Linear(32, 48), nn.Dropout(), nn.ReLU(True), nn.Linear(48, 16))


def moments_of(model, batches):
    weights = [weight for weight in find_weights(model) if weight.role == "weight"]
    return {w.names[0]: f for w, f in each_feedback(model, weights, batches)}


def assert_moments(feedback, x, part=0):
    """Its diagonal is raised for the doubt that few tokens leave."""
    found, expected = feedback._moments[part], x.T @ x / len(x)
    energies = expected.diagonal()
    energies += 2 * (len(energies) * energies + energies.mean()) / len(x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("spec", [SPEC, "nvfp4", "uint3:block=row,rule=minmax", "q4_0", "if4"])
def test_it_keeps_outputs_on_other_inputs_in_the_spec_that_was_asked_for(spec):
    model, x = network().eval(), related(200)
    nearest = pack(copy.deepcopy(model), weights=spec)
    calibrated = pack(copy.deepcopy(model), weights=spec, calibration=related(900).split(200))
    errors = [(each(x) - model(x)).square().mean() for each in (calibrated, nearest)]
    assert errors[0] < 0.5 * errors[1]
    assert calibrated[0].weight.spec is fpjit.Spec(spec)
    assert calibrated[0].weight.nbytes == nearest[0].weight.nbytes


def test_moments_are_of_all_batches_in_evaluation_mode_and_shared_inputs_share_them():
    model, batches = network().train(), [related(5), (related(300),), {"input": related(7)[None]}]
    x = torch.cat([batches[0], batches[1][0], batches[2]["input"][0]])
    found = moments_of(model, batches)
    assert_moments(found["0.weight"], x)
    assert_moments(found["3.weight"], model[0](x).relu().detach())
    assert model.training and type(model[0]) is nn.Linear

    found = moments_of(build("LlamaForCausalLM"), [torch.randint(100, (2, 9))] * 2)
    q, k, o = (found[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qko")
    assert q is k and q is not o


def test_a_layer_is_done_before_the_next_one_runs_and_the_head_never_does():
    events = []

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            for index, layer in enumerate(self.layers):
                events.append(index)
                x = layer(x)
            raise AssertionError

    model = Model()
    weights = [w for w in find_weights(model) if w.role == "weight"]
    for _ in each_feedback(model, weights, [torch.randn(4, 8)] * 2):
        events.append("done")
    assert events == [0, 0, "done", 1, 1, "done", 2, 2, "done"]


def test_many_batches_share_out_a_limit_of_threads(monkeypatch):
    monkeypatch.setattr(fpjit.torch._moments, "MOST_THREADS", 8)
    model, seen, before = network(), set(), torch.get_num_threads()
    model[0].register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
    pack(model, weights=SPEC, calibration=related(8).split(1))
    later = threading.Thread(target=lambda: seen.add(-torch.get_num_threads()))
    later.start()
    later.join()
    assert seen == {1, -before}


def test_padding_is_left_out():
    model, tokens = build("GPT2LMHeadModel"), torch.randint(3, 100, (2, 9))
    padded = {
        "input_ids": tokens,
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [4]])).long(),
    }
    found, expected = moments_of(model, [padded]), moments_of(model, [tokens[:1], tokens[1:, :4]])
    for name, feedback in found.items():
        torch.testing.assert_close(feedback._moments, expected[name]._moments, atol=1e-4, rtol=1e-4)


def test_a_convolution_sees_its_patches_by_group():
    layer, x = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), torch.randn(3, 4, 9, 9)
    patches = nn.functional.unfold(x, 3, padding=1, stride=2).mT.reshape(-1, 2, 18)
    [feedback] = moments_of(nn.Sequential(layer), [x]).values()
    for group in range(2):
        assert_moments(feedback, patches[:, group], group)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_each_expert_sees_its_own_tokens_and_one_may_see_none(implementation):
    model, seen = build("MixtralForCausalLM", num_local_experts=12), []
    model.set_experts_implementation(implementation)
    batches = list(torch.randint(3, 100, (3, 1, 2)))
    hook = model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, a: seen.append(a))
    with torch.no_grad():
        for batch in batches:
            model(batch)
    hook.remove()
    x, routes = (torch.cat([own[i] for own in seen]) for i in range(2))
    feedback = moments_of(model, batches)["model.layers.0.mlp.experts.gate_up_proj"]
    used = set(routes.flatten().tolist())
    for expert in used:
        assert_moments(feedback, x[(routes == expert).any(1)], expert)
    unused, weight = min(set(range(12)) - used), model.model.layers[0].mlp.experts.gate_up_proj
    expected = fpjit.simulate(weight[unused].detach(), f"{SPEC},rule=mse")
    pack(model, weights=SPEC, calibration=batches)
    assert torch.equal(
        model.model.layers[0].mlp.experts.gate_up_proj.dequantize()[unused], expected
    )


@pytest.mark.parametrize(
    "name",
    [
        *("GPT2LMHeadModel", "BertForMaskedLM", "GptOssForCausalLM", "Llama4ForCausalLM"),
        *("T5ForConditionalGeneration", "ResNetForImageClassification", "SiglipVisionModel"),
    ],
)
@torch.no_grad()
def test_architectures_gain_and_are_saved(name, tmp_path):
    model = build(name)
    plain, nearest = run(model), run(pack(copy.deepcopy(model), weights=SPEC))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the calibration's batches reach no product of 1 tensor")
        found = run(pack(model, weights=SPEC, calibration=[inputs_for(model)] * 40))
    assert (found - plain).norm() < 0.8 * (nearest - plain).norm()
    model.save_pretrained(tmp_path)
    assert torch.equal(run(type(model).from_pretrained(tmp_path)), found)


def test_convert_keeps_the_floats_and_pack_then_keeps_its_codes():
    model, batches, x = network().eval(), [related(400)], related(8)
    floats, packed = (
        model[0].weight.clone(),
        pack(copy.deepcopy(model), weights=SPEC, calibration=batches),
    )
    convert(model, weights=SPEC, calibration=batches)
    torch.testing.assert_close(model(x), packed(x))
    model(x).sum().backward()
    assert torch.equal(model[0].weight, floats) and model[0].weight.grad.any()

    other = convert(network().eval(), weights=SPEC, calibration=[related(4)])
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x))
    assert torch.equal(pack(model)[0].weight.dequantize(), packed[0].weight.dequantize())

    with torch.no_grad():
        other[0].weight[0, 0] += 1
    with pytest.raises(ValueError, match="changed since its calibration"):
        other(x)


def test_a_weight_that_is_never_reached_is_named():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.idle = nn.Linear(32, 8), nn.Linear(32, 8)

        def forward(self, x):
            return self.used(x)

    with pytest.warns(UserWarning, match=r"no product of 1 tensor, such as idle\.weight"):
        model = pack(Model(), weights=SPEC, calibration=related(9))
    assert isinstance(model.idle.weight, PackedWeight)
    with pytest.raises(ValueError, match="reach no product of the weights"):
        pack(Model(), weights=SPEC, skip="used", calibration=related(9))


@pytest.mark.parametrize(
    ("options", "kind", "saying"),
    [
        ({"calibration": []}, ValueError, "has no batch"),
        ({"calibration": "some text"}, TypeError, "takes batches"),
        ({"calibration": ["some text"]}, TypeError, "a tensor, or a tuple or a mapping"),
        ({"calibration": [torch.ones(2, 32), torch.ones(2, 5)]}, ValueError, "5 is not 32"),
        ({"calibration": [torch.full((2, 32), torch.nan)]}, ValueError, r"inputs of 0\.weight"),
        ({"weights": None}, ValueError, "needs a spec for the weights"),
        ({"weights": FakeQuantize("e4m3", clip=0.99)}, ValueError, "cannot be calibrated"),
    ],
)
def test_a_failure_changes_nothing_and_leaves_no_thread(options, kind, saying):
    model, threads = network(), threading.active_count()
    with pytest.raises(kind, match=saying):
        convert(model, **{"weights": SPEC, "calibration": [related(9)]} | options)
    assert type(model[0]) is nn.Linear and threading.active_count() == threads


def test_a_rotated_weight_is_multiplied_without_a_decoded_copy():
    layer, x = nn.Linear(64, 16), torch.randn(3, 64)
    packed = pack(layer, weights="int4:block=32,rotate=64")
    expected = nn.functional.linear(x, packed.weight.dequantize(), layer.bias)
    torch.testing.assert_close(packed(x), expected)
    f32 = fpjit.Spec("f32")
    graph = fpjit._graph.layer_graph(f32, packed.weight.spec, None, True)
    assert "f32:rotate=64" in fpjit._c.new_text(fpjit._c.graph_print, graph.handle)


def test_an_embedding_gets_searched_scales_and_no_warning():
    model = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 8))
    expected = fpjit.simulate(model[0].weight.detach(), f"{SPEC},rule=mse")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        pack(model, weights=SPEC, also="0", calibration=[torch.arange(9)])
    assert torch.equal(model[0].weight.dequantize(), expected)
