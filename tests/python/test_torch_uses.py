"""fpjit.torch: which weights are taken, and that every use in a forward pass sees them rounded."""

import copy
import pickle

import pytest
import torch
import torch.nn.utils.prune
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fpjit
from fpjit.torch import PackedWeight, Recipe, convert, pack

SPEC, STOCHASTIC = "e2m1:block=8", "e2m1:block=8,round=stochastic"
both_ways = pytest.mark.parametrize("change", [convert, pack])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


class Parent(nn.Module):
    """It reads its layer's weight, and never calls the layer."""

    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(16, 16), use

    def forward(self, x):
        return self.use(x, self.layer.weight)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return 2 * weight

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@torch.library.custom_op("tests::linear", mutates_args=())
def namesake(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x - weight[0]


def rounded_by_hand(model, name="layer.weight"):
    twin = copy.deepcopy(model)
    twin.get_parameter(name).data = fpjit.simulate(twin.get_parameter(name), SPEC)
    return twin


PRODUCTS = {
    "linear": lambda x, w: functional.linear(x, w),
    "keywords": lambda x, w: functional.linear(input=x, weight=w, bias=x[0]),
    "T": lambda x, w: x @ w.T,
    "untransposed": lambda x, w: torch.mm(x, w),
    "left": lambda x, w: w @ x.T,
    "vector": lambda x, w: w.matmul(x[0]),
    "addmm": lambda x, w: torch.addmm(x, x, w.t()),
    "slice": lambda x, w: x @ w[:8].transpose(0, 1),
    "chunk": lambda x, w: x @ w.chunk(2)[1].mT,
    "cast": lambda x, w: x.double() @ w.double().T,
    "scaled": lambda x, w: x @ (0.5 * w),
    "convolution": lambda x, w: functional.conv1d(x.T, w[..., None]),
    "checkpointed": lambda x, w: checkpoint(functional.linear, x, w, use_reentrant=False),
}
OTHER_USES = {
    "einsum": lambda x, w: torch.einsum("mk,nk->mn", x, w),
    "cat": lambda x, w: x @ torch.cat([w, w]).T,
    "sum": lambda x, w: x + w.sum(0),
    "rows": lambda x, w: x + w[torch.arange(6)],
    "iteration": lambda x, w: x + sum(w),
    "function": lambda x, w: x @ Doubled.apply(w),
    "fpjit": lambda x, w: x + fpjit.simulate(w, "f32")[0] + 0 * w[0],
    "data": lambda x, w: x @ w.data + x @ w.detach() + w[0],
}


@both_ways
@pytest.mark.parametrize("use", PRODUCTS | OTHER_USES)
def test_every_use_sees_the_rounded_values(change, use):
    model, x = Parent((PRODUCTS | OTHER_USES)[use]), torch.randn(6, 16, requires_grad=True)
    expected, found = rounded_by_hand(model), []
    for each in (change(model, weights=SPEC), expected):
        y = each(x)
        wanted = [x, each.layer.weight] if change is convert else [x]
        found.append((y, torch.autograd.grad(y.square().sum(), wanted)))
    torch.testing.assert_close(*found)


@both_ways
@pytest.mark.parametrize("use", sorted(PRODUCTS.keys() - {"keywords", "addmm"}))
def test_a_product_rounds_its_other_operand_along_the_sum(change, use):
    model, x = Parent(PRODUCTS[use]), torch.randn(6, 16)
    expected = rounded_by_hand(model)(fpjit.simulate(x, SPEC))
    torch.testing.assert_close(change(model, weights=SPEC, activations=SPEC)(x), expected)


@both_ways
def test_a_custom_op_is_not_taken_for_the_product_of_its_name(change):
    model, x = Parent(torch.ops.tests.linear), torch.randn(6, 16)
    expected = rounded_by_hand(model)(x)
    assert torch.equal(change(model, weights=SPEC)(x), expected)


def test_a_use_that_is_no_product_says_that_activations_are_not_rounded():
    model = convert(Parent(OTHER_USES["einsum"]), activations=SPEC)
    with pytest.warns(UserWarning, match="einsum sees a weight's values, but is no product"):
        model(torch.ones(6, 16))


def test_forward_itself_a_later_parent_and_a_checkpointed_function_all_count():
    model, x = Parent(PRODUCTS["T"]), torch.randn(6, 16, requires_grad=True)
    expected = rounded_by_hand(model)(x)
    model.layer = convert(model.layer, weights=SPEC)
    free = checkpoint(lambda x: x @ model.layer.weight.T, x, use_reentrant=False)
    for y in (model.forward(x), model(x), free):
        torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (free, expected)))


def test_outside_a_forward_pass_the_weight_is_the_parameter():
    model = nn.Sequential(nn.Conv1d(8, 8, 2))
    weight, twin = model[0].weight, copy.deepcopy(model)
    convert(model, weights=STOCHASTIC)
    seed = model[0].weights.seed
    for each in (model, twin):
        each[0].weight.grad = torch.ones(8, 8, 2)
        torch.optim.SGD([each[0].weight], lr=0.1, weight_decay=0.5).step()
    assert model[0].weight is weight and torch.equal(weight, twin[0].weight)
    assert model[0].weights.seed == seed


def test_asking_about_a_weight_rounds_nothing():
    model = Parent(lambda x, w: x.to(w).to(w.device, w.dtype).view(-1, len(w), w.T.size(0)))
    seed = convert(model, weights=STOCHASTIC).layer.weights.seed
    assert model(torch.ones(256)).shape == (1, 16, 16) and model.layer.weights.seed == seed


@torch.no_grad()
def test_a_write_in_a_forward_pass_reaches_the_parameter_or_raises():
    def write(x, w):
        w.data.clamp_(max=1)
        torch._foreach_clamp_max_([w], 0)
        w.T[3] = 7

    weight = convert(model := Parent(write), weights=SPEC).layer.weight
    expected = weight.clamp(max=0).index_fill(1, torch.tensor(3), 7)
    model(None)
    assert torch.equal(weight, expected)
    with pytest.raises(ValueError, match="a write cannot reach the weight"):
        convert(Parent(lambda x, w: w[0].zero_()), weights=SPEC)(None)
    with pytest.raises(ValueError, match="a packed weight cannot be written"):
        pack(Parent(write), weights=SPEC)(None)


def test_the_rounding_holds_for_whatever_takes_the_weights_place():
    model, other = (nn.Sequential(nn.Conv1d(16, 4, 1)) for _ in range(2))
    x, expected = torch.randn(16, 3), convert(copy.deepcopy(other), weights=SPEC)
    found = torch.func.functional_call(convert(model, weights=SPEC), other.state_dict(), x)
    model.load_state_dict(other.state_dict(), assign=True)
    for y in (found, model(x), pickle.loads(pickle.dumps(model))(x)):
        assert torch.equal(y, expected(x))
    nn.utils.prune.identity(model[0], "weight")
    assert torch.equal(model(x), expected(x))
    with pytest.raises(ValueError, match="a parametrization would end the rounding of weight"):
        nn.utils.parametrizations.weight_norm(expected[0])


@both_ways
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d])
def test_a_convolution_has_blocks_along_its_inputs(change, kind):
    model = nn.Sequential(kind(16, 8, 2, stride=2, bias=False))
    expected, x = copy.deepcopy(model), torch.randn(2, 16, *[4] * (model[0].weight.ndim - 2))
    rows = expected[0].weight.detach().flatten(1)
    rows = rows.T if expected[0].transposed else rows
    rows.copy_(fpjit.simulate(rows, SPEC))
    along_channels = fpjit.simulate(x.movedim(1, -1), SPEC).movedim(-1, 1)
    found = change(model, weights=SPEC, activations=SPEC)(x)
    torch.testing.assert_close(found, expected(along_channels))


def test_a_convolution_rounds_its_gradient_along_the_channels():
    model, x = nn.Sequential(nn.Conv1d(4, 16, 2)), torch.randn(2, 4, 5)
    expected, gradient = copy.deepcopy(model), torch.randn(2, 16, 4)
    convert(model, gradients=SPEC)(x).backward(gradient)
    expected(x).backward(fpjit.simulate(gradient.mT, SPEC).mT)
    torch.testing.assert_close(model[0].weight.grad, expected[0].weight.grad)
    torch.testing.assert_close(model[0].bias.grad, gradient.sum((0, 2)))


@both_ways
@pytest.mark.parametrize("others", [None, 16, 8])
def test_multihead_attention_rounds_weights_and_activations(change, others):
    model = nn.MultiheadAttention(16, 2, kdim=others, vdim=others, batch_first=True).eval()
    x, expected, seen = torch.randn(2, 5, 16), copy.deepcopy(model), []
    memory = x if others is None else torch.randn(2, 3, others)
    for weight in (w for w in expected.parameters() if w.ndim == 2):
        weight.data = fpjit.simulate(weight, SPEC)
    change(model, weights=SPEC, activations=SPEC).out_proj.activations = "f32"
    model.out_proj.activations.register_forward_hook(lambda *call: seen.append(call))
    with torch.no_grad():
        found = model(x, memory, memory)
    torch.testing.assert_close(
        found, expected(*(fpjit.simulate(t, SPEC) for t in (x, memory, memory)))
    )
    assert len(seen) == 1


@both_ways
def test_recurrent_layers_and_weight_norm(change):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
    model, x = nn.Sequential(normed, nn.LSTM(16, 8)), torch.randn(5, 16)
    expected = model
    for name in ("0.parametrizations.weight.original1", "1.weight_ih_l0", "1.weight_hh_l0"):
        expected = rounded_by_hand(expected, name)
    for each in (change(model, weights=SPEC), copy.deepcopy(model)):
        torch.testing.assert_close(each(x)[0], expected(x)[0])
    assert len(normed.parametrizations.weight) == 1


def test_experts_train_under_a_recipe_as_separate_layers_do():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.Parameter(torch.randn(2, 16, 32))

        def forward(self, x):
            return x @ self.experts.mT

    pair = SPEC, SPEC
    recipe, x = Recipe(y=pair, dx=pair, dw=pair), torch.randn(2, 8, 32)
    model = convert(Experts(), recipe=recipe)
    model(x).square().sum().backward()
    for weight, rows, found in zip(model.experts, x, model.experts.grad, strict=True):
        layer = convert(nn.Linear(32, 16, bias=False), recipe=recipe)
        layer.load_state_dict({"weight": weight})
        layer(rows).square().sum().backward()
        assert torch.equal(found, layer.weight.grad)


def model_with_all_kinds():
    block = {
        "conv": nn.Conv1d(8, 8, 2, bias=False),
        "router": nn.Linear(8, 2),
        "up": nn.Linear(8, 32),
    }
    parts = {"embed": nn.Embedding(10, 8), "lm_head": nn.Linear(8, 10)}
    return nn.ModuleDict({"layers": nn.ModuleList([nn.ModuleDict(block)]), **parts})


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["conv", "up"]),
        ({"also": ["embed", "lm_head"]}, ["conv", "up", "embed", "lm_head"]),
        ({"also": "*.router.weight", "skip": "*.conv"}, ["router", "up"]),
    ],
)
def test_the_default_is_the_layers_and_patterns_change_it(options, names):
    model = pack(model_with_all_kinds(), weights=SPEC, **options)
    packed = [name for name, x in model.named_parameters() if isinstance(x, PackedWeight)]
    assert [name.split(".")[-2] for name in packed] == names


def test_one_line_says_what_share_is_rounded(capsys):
    model = convert(model_with_all_kinds(), weights=SPEC)
    pack(convert(model, activations=SPEC, quiet=True), skip="*.conv")
    others = "1 router, 3 vectors, 1 embedding, 1 head"
    assert capsys.readouterr().err.splitlines() == [
        f"fpjit: rounded 2 tensors with 63.6% of the values; kept {others}",
        f"fpjit: packed 1 tensor with 42.4% of the values; kept 1 weight, {others}",
    ]


def test_what_cannot_be_taken_is_an_error():
    for options, cause in [
        ({"weights": SPEC, "also": "head"}, "also has 'head', which matches no"),
        ({"recipe": "fp8", "also": "embed"}, "embed.weight, but a recipe is for linear layers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            convert(model_with_all_kinds(), **options)
