"""fpjit.torch: from a sweep's plan, through a quantized file, to a packed model."""

import copy
import subprocess

import pytest
import torch
from helpers import assert_same_tensor
from torch import nn
from transformers.pytorch_utils import Conv1D

import fpjit
from fpjit.torch import PackedLinear, convert, dequantize_on_load, pack

TOKENS = torch.arange(12).view(2, 6)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    torch.manual_seed(1)
    monkeypatch.chdir(tmp_path)


def network():
    """The Conv1D is square, so that no shape gives a missing transpose away."""
    return nn.Sequential(nn.Embedding(12, 40), nn.Linear(40, 32), Conv1D(32, 32), nn.Linear(32, 7))


def rounded(model, plan):
    twin = copy.deepcopy(model)
    for name, spec in plan.items():
        x = twin.get_parameter(name)
        is_turned = isinstance(twin[int(name[0])], Conv1D) and x.ndim == 2
        x.data = fpjit.simulate(x.T, spec).T.contiguous() if is_turned else fpjit.simulate(x, spec)
    return twin


@pytest.mark.parametrize("change", [convert, pack])
def test_a_plan_gives_each_layer_its_spec(change):
    model, plan = network(), {"1.weight": "mxfp4", "2.weight": "int3:block=8,rotate=8"}
    plan |= {"0.weight": "e2m1", "1.bias": "int2:block=8"}
    expected = rounded(model, plan)(TOKENS)
    change(model, weights={**plan, "3.weight": None})
    torch.testing.assert_close(model(TOKENS), expected)


@pytest.mark.parametrize("change", [convert, pack])
def test_a_spec_means_the_same_in_a_plan_as_alone(change):
    model = network()
    planned = change(copy.deepcopy(model), weights={f"{i}.weight": "mxfp4" for i in (1, 2, 3)})
    assert torch.equal(planned(TOKENS), change(model, weights="mxfp4")(TOKENS))


@pytest.mark.parametrize("change", [convert, pack])
def test_an_entry_that_cannot_be_applied_is_an_error(change):
    model = pack(network().append(nn.BatchNorm1d(6)), weights={"1.weight": "mxfp4"})
    model[3].weight = model[2].weight
    for plan, cause in [
        ({"4.running_mean": "e4m3"}, "which is a buffer"),
        ({"1.weight": "e4m3"}, "which is packed as e2m1"),
        ({"2.weight": "e4m3", "3.weight": "e5m2"}, "different specs to 2.weight and 3.weight"),
    ]:
        with pytest.raises(ValueError, match=cause):
            change(model, weights=plan)


@pytest.mark.parametrize("change", [convert, pack])
def test_a_plan_keeps_what_it_lacks_and_turns_off_with_none(change):
    model = network()
    expected = rounded(model, {"1.weight": "e2m1:block=row"})(TOKENS)
    change(convert(model, weights="e2m1:block=row"), weights={"2.weight": None, "3.weight": None})
    torch.testing.assert_close(model(TOKENS), expected)


def test_a_plan_may_name_a_tied_weight_by_its_other_name():
    model = nn.Sequential(nn.Embedding(12, 40), nn.Linear(40, 12))
    model[1].weight = model[0].weight
    assert pack(model, weights={"0.weight": "nf4"})[1].weight.spec == fpjit.Spec("nf4")


@pytest.mark.parametrize("change", [convert, pack])
@pytest.mark.parametrize("name", ["1", "9.weight"])
def test_a_plan_names_only_parameters(change, name):
    with pytest.raises(ValueError, match=f"'{name}', which is the name of no parameter"):
        change(network(), weights={name: "mxfp4"})


@pytest.mark.parametrize("change", [convert, pack])
@pytest.mark.parametrize("skip", ["1", "1.weight", ["*.bias", "[01].weight"]])
def test_skip_takes_modules_and_parameters(change, skip):
    model = network()
    kinds = [type(layer) for layer in model]
    change(model, weights="mxfp4", skip=skip)
    assert [type(layer) in kinds for layer in model] == [True, True, False, False]


def test_skip_may_name_a_packed_layer():
    model = pack(network(), weights={"1.weight": "mxfp4"})
    pack(model, weights="mxfp8", skip=["1.weight", "2"])
    assert [isinstance(layer, PackedLinear) for layer in model] == [False, True, False, True]


def quantized_file(model, *words, library="torch"):
    fpjit.save("plain.safetensors", model.state_dict())
    command = [fpjit._c.DIRECTORY / "fpjit", "quantize", "plain.safetensors", "q.safetensors"]
    subprocess.run([*command, *words], check=True, capture_output=True)
    return fpjit.load("q.safetensors", library=library)


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "uint3:block=16,rule=minmax", "e4m3", "f16"])
def test_a_packed_model_loads_the_commands_codes(spec):
    trained, x = nn.Sequential(nn.Linear(40, 7)), torch.randn(6, 40)
    tensors = quantized_file(trained, "--to", spec, "--keep", "*.bias")
    model = pack(nn.Sequential(nn.Linear(40, 7)), weights=spec)
    model.load_state_dict(tensors)
    assert_same_tensor(model[0].weight.to_qtensor(), fpjit.quantize(trained[0].weight, spec))
    torch.testing.assert_close(model(x), rounded(trained, {"0.weight": spec})(x))
    assert sorted(tensors) == ["0.bias", "0.weight"]


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_sweeps_plan_serves_the_command_and_pack(library):
    trained = network()
    result = fpjit.sweep(trained, ["mxfp4", "int6:block=32"], also="*")
    result.save("plan.json", budget=6)
    tensors, plan = quantized_file(trained, "--plan", "plan.json", library=library), result.plan(6)
    assert {spec.bits for spec in plan.values()} == {4, 6} and plan.keys() == tensors.keys()
    assert [plan[f"{i}.weight"].block for i in (1, 2, 3)] == [(1, 32)] * 3
    assert [tensors[f"{i}.weight"].spec.block for i in (1, 2, 3)] == [(1, 32), (32, 1), (1, 32)]
    model, plain = copy.deepcopy(pack(network(), weights=plan)), network()
    plain.register_load_state_dict_pre_hook(dequantize_on_load)
    for each in (model, plain):
        each.load_state_dict(tensors)
        torch.testing.assert_close(each(TOKENS), rounded(trained, plan)(TOKENS))
    assert_same_tensor(model[2].weight.to_qtensor().T, tensors["2.weight"])


@pytest.mark.parametrize("spec", ["mxfp4", "mxfp4:block=32x1"])
def test_a_transposed_layer_takes_the_specs_that_its_file_shows(spec):
    trained, x = Conv1D(32, 32), torch.randn(6, 32)
    q = fpjit.quantize(trained.weight, spec)
    model = pack(Conv1D(32, 32), weights={"weight": q.spec})
    model.load_state_dict({"weight": q, "bias": trained.bias})
    torch.testing.assert_close(model(x), x @ fpjit.dequantize(q))


def test_a_convolution_takes_blocks_that_lie_along_its_kernel():
    trained, x = nn.Conv1d(4, 4, 3, bias=False), torch.randn(4, 5)
    q = fpjit.quantize(trained.weight, "mxfp4")
    pack(trained, weights="mxfp4").load_state_dict({"weight": q})
    assert torch.equal(trained(x), nn.functional.conv1d(x, fpjit.dequantize(q)))


@pytest.mark.parametrize(
    ("layer", "spec", "cause"),
    [
        (nn.Linear(32, 32), "mxfp8", "saved codes are e2m1.*layer's are e4m3.*the file's specs"),
        (nn.Linear(31, 32), "mxfp4", r"shape \(32, 32\), but it needs \(32, 31\)"),
        (Conv1D(32, 32), "mxfp4:block=16", "saved codes are e2m1:block=32,.*are e2m1:block=16x1"),
    ],
)
def test_a_file_that_does_not_fit_is_not_loaded(layer, spec, cause):
    model, tensors = pack(layer, weights=spec), quantized_file(nn.Linear(32, 32), "--to", "mxfp4")
    before = model.weight.to_qtensor()
    with pytest.raises(RuntimeError, match=f"weight: .*{cause}") as error:
        model.load_state_dict(tensors)
    assert "Missing" not in str(error.value)
    assert_same_tensor(model.weight.to_qtensor(), before)
