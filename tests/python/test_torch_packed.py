"""fpjit.torch: a PackedWeight as a parameter."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fpjit
from fpjit.torch import PackedWeight, convert, pack

TOKENS = torch.tensor([[0, 20, 7], [7, 23, 22]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def network():
    model = nn.Sequential(
        nn.Embedding(24, 32), nn.Conv1d(3, 3, 1), nn.Linear(32, 32), nn.Linear(32, 24)
    )
    model[3].weight = model[0].weight
    return model


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "spec",
    [
        *("mxfp4", "nvfp4", "uint3:block=16,rule=minmax", "e4m3", "int8:block=col"),
        *("int5:block=5x8", "e2m1:block=tensor", "int4:block=row,rotate=8x1"),
    ],
)
def test_a_packed_embedding_gathers_rows_and_shares_its_codes_with_the_head(spec):
    model = network()
    table = fpjit.simulate(model[0].weight, spec)
    expected = convert(model, weights={"0.weight": spec})(TOKENS)
    pack(model)
    assert isinstance(model[0].weight, PackedWeight) and model[3].weight is model[0].weight
    assert torch.equal(model[0](TOKENS), table[TOKENS]) and model[0](TOKENS[:0]).shape == (0, 3, 32)
    with Watcher() as watcher:
        found = model(TOKENS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    assert [name for name in watcher.names if "packed" in name] == ["packed_rows", "packed_product"]
    for index in (-1, 24):
        with pytest.raises(IndexError, match="a table of 24 rows"):
            model[0](torch.tensor([index]))


def test_it_reads_as_the_weight_that_it_replaces():
    plain = nn.Conv2d(8, 4, 2, dtype=torch.float64)
    expected = fpjit.simulate(plain.weight.flatten(1), "mxfp4").view(4, 8, 2, 2)
    weight = pack(plain, weights="mxfp4").weight
    assert isinstance(weight, nn.Parameter) and not weight.requires_grad
    assert (weight.shape, weight.dtype, weight.to_qtensor().shape) == (
        (4, 8, 2, 2),
        torch.float64,
        (4, 32),
    )
    assert torch.equal(weight.dequantize(), expected) and torch.equal(
        2 * weight[1], 2 * expected[1]
    )


@pytest.mark.parametrize(
    "statement",
    [
        *("layer.weight.data = w", "layer.weight.data += 1", "layer.weight.copy_(w)"),
        *("layer.weight[0] = 1", "layer.weight.data[:2] = 1", "layer.weight[0].zero_()"),
        *("nn.init.normal_(layer.weight)", "torch.add(w, 1, out=layer.weight)"),
        *("layer.state_dict()['weight.codes'].zero_()", "layer.state_dict()['weight.spec'][0] = 1"),
    ],
)
def test_a_write_that_would_be_lost_raises(statement):
    layer = pack(nn.Linear(8, 4), weights="mxfp4")
    before = layer.weight.dequantize()
    with pytest.raises(ValueError, match=r"cannot be written|read-only copy"), torch.no_grad():
        exec(statement, {"torch": torch, "nn": nn, "layer": layer, "w": torch.ones(4, 8)})
    assert torch.equal(layer.weight, before)


def test_a_new_parameter_takes_effect():
    layer, x = pack(nn.Linear(8, 4, bias=False), weights="mxfp4"), torch.randn(8)
    layer.weight = nn.Parameter(torch.ones(4, 8))
    torch.testing.assert_close(layer(x), x.sum().expand(4))


@pytest.mark.parametrize("way", ["assign", "to_empty"])
@pytest.mark.parametrize("spec", ["nvfp4", fpjit.ScalingState("e4m3")])
def test_a_model_is_packed_on_the_meta_device_and_then_loaded(way, spec):
    options = {"weights": spec, "activations": "e4m3", "also": "0"}
    saved = pack(network(), **options)
    with torch.device("meta"):
        model = pack(network(), **options)
    assert all(x.is_meta for x in model.parameters())
    assert list(model.state_dict()) == list(saved.state_dict())
    with Watcher() as watcher:
        if way == "to_empty":
            model.to_empty(device="cpu")
        model.load_state_dict(saved.state_dict(), assign=way == "assign")
    assert "packed_values" not in watcher.names and model[3].weight is model[0].weight
    assert torch.equal(model(TOKENS), saved(TOKENS))


def test_ties_outlast_copies_casts_and_pickles():
    model = pack(network(), weights="mxfp4", also="0")
    expected, size = model(TOKENS), model[0].weight.nbytes
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in (*twins, model.double().float().share_memory()):
        assert each[3].weight is each[0].weight and each[0].weight.nbytes == size
        assert torch.equal(each(TOKENS), expected)
    with torch.inference_mode():
        assert model.bfloat16()(TOKENS).dtype == torch.bfloat16
        model.load_state_dict(model.state_dict())
    assert model[0].weight.nbytes == size and "weight='e2m1:block=32,scale=e8m0'" in repr(model)


def test_codes_are_loaded_whole_or_not_at_all():
    layer, other = (pack(nn.Linear(8, 4), weights="mxfp4") for _ in range(2))
    before, state = layer.weight.dequantize(), other.state_dict()
    del state["weight.scale_codes"]
    with pytest.raises(RuntimeError, match="only whole, but these lack scale_codes"):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_direct_call_gives_the_bits_of_the_op(dtype):
    layer = pack(nn.Linear(40, 7, dtype=dtype), weights="nvfp4")
    rows = torch.randn(7, 40, dtype=dtype)
    for x in (rows, rows[0], rows[3:], rows[:0], rows[::2], rows[None], torch._neg_view(rows)):
        with Watcher() as watcher:
            expected = layer(x.clone())
        assert "packed_product" in watcher.names and torch.equal(layer(x), expected)
        with torch.no_grad():
            assert torch.equal(layer(x), expected)
    with torch.no_grad():
        freed = rows.clone()[3:]
        freed.untyped_storage().resize_(0)
        for x, cause in [(freed, "no memory"), (rows.int(), "must be of f16")]:
            with pytest.raises((TypeError, ValueError), match=cause):
                layer(x)
