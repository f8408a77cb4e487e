"""fpjit.torch: from a sweep's plan, through a quantized file, to a packed model."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import fpjit
from fpjit.torch import PackedLinear, convert, pack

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
        twin.get_parameter(name).data = fpjit.simulate(twin.get_parameter(name), spec)
    return twin


@pytest.mark.parametrize("change", [convert, pack])
def test_a_plan_gives_each_layer_its_spec(change):
    model, plan = network(), {"1.weight": "mxfp4", "2.weight": "int3:block=8,rotate=8"}
    expected = rounded(model, plan)(TOKENS)
    change(model, weights={**plan, "0.weight": "e2m1", "1.bias": "e2m1", "3.weight": None})
    torch.testing.assert_close(model(TOKENS), expected)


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
