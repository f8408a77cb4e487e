"""Training recipes, against plain statements of them in PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import fpjit
from fpjit.torch import Recipe, convert, pack

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PRESETS = ["fp8", "mxfp8", "nvfp4"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def products(layer, x, g):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), g)


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6 * float(theirs.abs().max()))


def fp8(x, scale, dtype):
    largest = torch.finfo(dtype).max
    return (x / scale).clamp(-largest, largest).to(dtype).float() * scale


def least_power(x, dtype):
    return 2 ** torch.log2(x / torch.finfo(dtype).max).ceil()


def test_fp8_scales_each_tensor_by_its_earlier_maxima():
    layer = convert(nn.Linear(64, 32, bias=False), recipe="fp8")
    kinds = {"x": torch.float8_e4m3fn, "w": torch.float8_e4m3fn, "g": torch.float8_e5m2}
    seen = {name: [] for name in kinds}
    for size in (1, 3, 0.01, 50):
        given = {"x": size * torch.randn(48, 64), "w": layer.weight.detach()}
        given["g"], rounded = torch.randn(48, 32) / size, {}
        for name, dtype in kinds.items():
            scale = least_power(max(seen[name]), dtype) if seen[name] else 1
            rounded[name] = fp8(given[name], scale, dtype)
            seen[name].append(given[name].abs().max())
        x, w, g = rounded.values()
        assert_close(products(layer, given["x"], given["g"]), (x @ w.T, g @ w, g.T @ x))


def mxfp8(x):
    blocks, dtype = x.unflatten(1, (-1, 32)), torch.float8_e4m3fn
    return fp8(blocks, least_power(blocks.abs().amax(2, True), dtype), dtype).flatten(1)


@pytest.mark.parametrize("is_conv1d", [False, True])
def test_mxfp8_rounds_each_operand_along_the_axis_that_is_summed(is_conv1d):
    layer = convert(Conv1D(32, 64) if is_conv1d else nn.Linear(64, 32, False), recipe="mxfp8")
    x, g, w = torch.randn(96, 64), torch.randn(96, 32), layer.weight.detach()
    w = w.T if is_conv1d else w
    y, dx, dw = (mxfp8(a) @ mxfp8(b).T for a, b in ((x, w), (g, w.T), (g.T, x.T)))
    assert_close(products(layer, x, g), (y, dx, dw.T if is_conv1d else dw))


def nvfp4(x, rows=1, seed=None):
    tensor_scale = x.abs().max() / (6 * 448)
    maxima = x.abs().reshape(-1, rows, x.shape[1] // 16, 16).amax((1, 3))
    scales = fp8(maxima / 6 / tensor_scale, 1, torch.float8_e4m3fn) * tensor_scale
    scales = scales.repeat_interleave(rows, 0).repeat_interleave(16, 1)
    if seed is not None:  # Only the draws are fpjit's.
        return (
            fpjit.simulate((x / scales).contiguous(), "e2m1:round=stochastic", seed=seed) * scales
        )
    return FP4[((x / scales).abs()[..., None] - FP4).abs().argmin(-1)] * x.sign() * scales


def test_nvfp4_has_square_weight_blocks_stochastic_gradients_and_a_random_hadamard():
    layer = convert(nn.Linear(64, 32, bias=False), recipe="nvfp4")
    x, g, w = torch.randn(40, 64), torch.randn(40, 32), layer.weight.detach()
    signs = 1 - 2 * fpjit.simulate(torch.full((16,), 0.5), "int2:round=stochastic", seed=0)
    assert set(signs.tolist()) == {-1, 1}
    hadamard = torch.ones(1, 1)
    for _ in range(4):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)

    def mixed(t):
        runs = nn.functional.pad(t.T, (0, 8)).unflatten(1, (3, 16))
        return (runs @ (signs[:, None] * hadamard / 4)).flatten(1)

    for _ in range(2):
        y = nvfp4(x) @ nvfp4(w, 16).T
        dx = nvfp4(g, seed=layer.recipe.dx[0].seed) @ nvfp4(w, 16)
        dw = nvfp4(mixed(g), seed=layer.recipe.dw[0].seed) @ nvfp4(mixed(x)).T
        assert_close(products(layer, x, g), (y, dx, dw))


def test_an_empty_recipe_is_the_plain_layer_even_under_a_transform():
    plain, x, g = nn.Linear(20, 7), torch.randn(3, 5, 20), torch.randn(3, 5, 7)
    layer = convert(copy.deepcopy(plain), recipe=Recipe(hadamard=8, seed=2**64 - 1))
    assert_close(products(layer, x, g), products(plain, x, g))
    torch.testing.assert_close(torch.autograd.grad(layer(x), layer.bias, g)[0], g.sum((0, 1)))
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16


def test_a_recipe_may_model_the_accumulator():
    pair, options = ("e4m3:block=row", "e4m3:block=tensor"), {"acc": "h100-fp8", "promote": 128}
    layer = convert(nn.Linear(256, 32, False), recipe=Recipe(y=pair, dx=pair, dw=pair, **options))
    x, g, w = torch.rand(160, 256), torch.rand(160, 32), layer.weight.detach()
    for found, (a, b) in zip(products(layer, x, g), ((x, w), (g, w.T), (g.T, x.T)), strict=True):
        factors = fpjit.quantize(a, pair[0]), fpjit.quantize(b, pair[1]).T
        assert torch.equal(found, fpjit.matmul(*factors, **options))
        assert not torch.equal(found, fpjit.matmul(*factors))


@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "compile", "pickle", "state_dict"])
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4"])
def test_training_goes_the_same_way(recipe, way):
    plain = convert(nn.Linear(32, 32), recipe=recipe)
    plain(torch.randn(16, 32)).sum().backward()
    other = pickle.loads(pickle.dumps(plain))
    if way == "state_dict":
        other = convert(nn.Linear(32, 32), recipe=recipe)
        other.load_state_dict(plain.state_dict())

    def twice(x):
        return other(other(x).tanh())

    run = {
        "checkpoint": lambda x: checkpoint(twice, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(twice, x, use_reentrant=True),
        "compile": torch.compile(twice, fullgraph=True, backend="aot_eager"),
    }.get(way, twice)
    for size in (1, 9):
        x = (size * torch.randn(16, 32)).requires_grad_()
        plain.zero_grad(), other.zero_grad()
        plain(plain(x).tanh()).square().sum().backward()
        run(x).square().sum().backward()
        torch.testing.assert_close(other.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("recipe", PRESETS)
def test_a_trained_layer_packs_as_its_forward_product_rounds(recipe):
    layer, x = convert(nn.Linear(64, 32), recipe=recipe), torch.randn(8, 64)
    layer(x)
    expected = layer.eval()(x)
    torch.testing.assert_close(pack(layer)(x), expected)


def test_a_recipe_and_the_roles_exclude_each_other():
    layer = convert(convert(nn.Linear(4, 4), weights="int2"), recipe="mxfp8")
    assert layer.weights is None and convert(layer).recipe is layer.recipe
    with pytest.raises(ValueError, match="give no weights"):
        convert(layer, recipe="fp8", weights="e4m3")
    with pytest.raises(ValueError, match="pass recipe=None"):
        convert(layer, weights="e4m3")
    assert convert(layer, weights="e4m3", recipe=None).recipe is None


@pytest.mark.parametrize(
    ("make", "saying"),
    [
        (lambda: "fp4", "'fp8', 'mxfp8', 'nvfp4' or a Recipe"),
        (lambda: Recipe(y="mxfp4"), "must be a pair"),
        (lambda: Recipe(dx=("mxfp5", None)), "mxfp5"),
        (lambda: Recipe(hadamard=12), "power of two"),
        (lambda: Recipe(acc="h200"), "h100-fp8"),
    ],
)
def test_mistakes_are_named(make, saying):
    with pytest.raises((TypeError, ValueError), match=saying):
        convert(nn.Linear(4, 4), recipe=make())
