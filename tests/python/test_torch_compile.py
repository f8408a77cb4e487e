"""fpjit.torch under torch.compile."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpjit
from fpjit.torch import FakeQuantize, Linear, clip_outliers, convert, fake_quantize, pack
from fpjit.torch._history import PEEK, History, new_handle

STOCHASTIC = "e2m1:round=stochastic"


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(1)
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(
    "name",
    [
        *("round_trip", "scaled_round_trip", "round_gradient"),
        *("rounding_slope", "outlier_bounds"),
        *("packed_product", "packed_values", "packed_rows"),
    ],
)
def test_each_op_keeps_pytorchs_rules(name):
    x, seed = torch.randn(40, 6).T.requires_grad_(), torch.tensor(1)
    state, layer = fpjit.ScalingState("e2m1"), pack(nn.Linear(40, 7), weights="mxfp4")
    weight, handle = layer.weight, new_handle(History(0, state))
    arguments = {
        "round_trip": (x, STOCHASTIC, seed, [5.0, 3.0]),
        "scaled_round_trip": (x, str(state.spec), seed, [5.0, 3.0], handle, PEEK),
        "round_gradient": (x, STOCHASTIC, seed, None, PEEK),
        "rounding_slope": (x.detach(), "mxfp4", None, None, 5.0, 3.0),
        "outlier_bounds": (x.detach(), 0.9, "col"),
        "packed_product": (x, weight._data, layer.bias, weight._form, None, True),
        "packed_values": (weight._data, weight._form, torch.bfloat16),
        "packed_rows": (torch.tensor([[6, 1]]), weight._data, weight._form, torch.float32),
    }
    verdicts = torch.library.opcheck(getattr(torch.ops.fpjit, name), arguments[name])
    assert set(verdicts.values()) == {"SUCCESS"}


def test_the_functions_need_no_graph_break():
    spec = fpjit.Spec("mxfp4")

    def function(x, seed):
        clipped, residual = clip_outliers(x, 0.9, over="row")
        noisy = fake_quantize(residual, STOCHASTIC, seed=seed)
        return fake_quantize(clipped, spec, gradient="dge") + fake_quantize(noisy, torch.bfloat16)

    fast = compiled(function)
    for columns, seed in [(10, 1), (40, 2), (50, 2**64 - 1), (50, torch.tensor(4))]:
        x = torch.randn(6, columns, requires_grad=True)
        found, expected = fast(x, seed), function(x, seed)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))


def stateful_network():
    shared = nn.Linear(40, 40)
    return convert(
        nn.Sequential(shared, nn.ReLU(), shared, nn.Linear(40, 7)),
        weights=FakeQuantize(STOCHASTIC + ",bias=5", gradient="dge"),
        activations=fpjit.ScalingState("e4m3", window=2),
        gradients=fpjit.ScalingState(STOCHASTIC, window=2),
    )


def assert_trains_alike(model, twin, run_twin):
    for size in (1, 9, 3):
        x = size * torch.randn(6, 40)
        model(x).square().sum().backward()
        run_twin(x).square().sum().backward()
        torch.testing.assert_close(twin[0].weight.grad, model[0].weight.grad)
    assert twin[0].weights.seed == model[0].weights.seed
    for role in ("activations", "gradients"):
        found, expected = getattr(twin[0], role).scaling, getattr(model[0], role).scaling
        assert (found.count, found.scale) == (6, expected.scale)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_seeds_and_scales_advance_as_they_do_eagerly(backend):
    model = stateful_network()
    twin = copy.deepcopy(model)
    assert_trains_alike(model, twin, compiled(twin, backend))


def test_checkpointing_inside_a_compiled_function():
    model = stateful_network()
    twin = copy.deepcopy(model)
    assert_trains_alike(model, twin, compiled(lambda x: checkpoint(twin, x, use_reentrant=False)))


def test_checkpointing_around_a_compiled_layer():
    layer = Linear(40, 7, weights=STOCHASTIC + ",bias=5", activations=fpjit.ScalingState("e4m3"))
    twin, x = copy.deepcopy(layer), torch.randn(6, 40, requires_grad=True)
    found = checkpoint(compiled(twin), x, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, layer(x))))
    assert (twin.weights.seed, twin.activations.scaling.count) == (layer.weights.seed, 1)


def test_one_graph_serves_many_layers_and_steps():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    run = compiled(lambda layer, x: layer(x), count)
    layers = [Linear(40, 7, activations=fpjit.ScalingState(STOCHASTIC)) for _ in range(3)]
    for layer in 2 * layers:
        run(layer, torch.randn(6, 40))
    assert len(graphs) == 1 and [layer.activations.scaling.count for layer in layers] == [2, 2, 2]


def test_a_packed_model_at_any_size_and_after_loading():
    model, other = (
        pack(nn.Sequential(nn.Linear(40, 7)), weights="mxfp4", activations="e4m3") for _ in range(2)
    )
    fast = compiled(model, dynamic=True)
    for rows in (6, 9):
        x = torch.randn(rows, 40)
        assert torch.equal(fast(x), model(x))
    model.load_state_dict(other.state_dict())
    assert torch.equal(fast(x), other(x))


class Reader(nn.Module):
    """It calls none of its linear layers."""

    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(9, 32), nn.Linear(32, 32)
        self.conv, self.attention = nn.Conv1d(32, 32, 1), nn.MultiheadAttention(32, 2)
        self.experts = nn.Parameter(torch.randn(2, 32, 32))

    def forward(self, tokens):
        x = self.table(tokens).to(self.inner.weight.dtype) @ self.inner.weight.T
        x = self.conv(x.mT).mT + self.inner.weight.sum(0)
        x = self.attention(x, -x, x)[0]
        return self.attention(x, x, x)[0] @ self.experts.transpose(1, 2)


@pytest.mark.parametrize("change", [convert, pack])
def test_weights_that_a_parent_reads(change):
    model = change(Reader(), weights="mxfp4", activations="e4m3", also="table")
    tokens, parameters = (
        torch.randint(9, (2, 5)),
        [x for x in model.parameters() if x.requires_grad],
    )
    found, expected = compiled(model)(tokens), model(tokens)
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(y.sum(), parameters, materialize_grads=True) for y in (found, expected)
    )
    torch.testing.assert_close(*gradients)
    assert model.to(torch.float64)(tokens).dtype == torch.float64


@pytest.mark.parametrize("is_strict", [False, True])
def test_export_sees_the_weights_that_a_parent_reads(is_strict):
    model = convert(Reader(), weights="mxfp4", activations="e4m3", also="table")
    tokens = torch.randint(9, (2, 5))
    exported = torch.export.export(model, (tokens,), strict=is_strict)
    torch.testing.assert_close(exported.module()(tokens), model(tokens))
    with pytest.raises(RuntimeError, match="torch.export cannot take prepacked weights"):
        torch.export.export(pack(model), (tokens,), strict=is_strict)


def test_export_takes_only_what_means_the_same_in_another_process():
    x, layer = torch.randn(6, 40), Linear(40, 7, weights="mxfp4")
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))
    for refused, cause in [
        (pack(layer), "prepacked weights"),
        (FakeQuantize(STOCHASTIC), "a seed"),
    ]:
        with pytest.raises(RuntimeError, match=f"torch.export cannot take {cause}"):
            torch.export.export(refused, (x,))
