"""fpjit.torch: linear layers, packed layers, and converting models."""

import copy
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from helpers import assert_same_tensor
from torch import nn
from torch.utils.checkpoint import checkpoint

import fpjit
from fpjit.torch import FakeQuantize, Linear, PackedLinear, convert, pack

STOCHASTIC = "e2m1:round=stochastic"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def network():
    return nn.Sequential(nn.Linear(40, 32), nn.ReLU(inplace=True), nn.Linear(32, 7, bias=False))


def gpt2():
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def test_each_role_has_its_own_spec():
    layer = Linear(40, 7, weights="mxfp4", activations="e4m3", gradients="e5m2")
    x, gradient = torch.randn(6, 40, requires_grad=True), torch.randn(6, 7)
    y = layer(x)
    y.backward(gradient)
    w, a = fpjit.simulate(layer.weight, "mxfp4"), fpjit.simulate(x, "e4m3")
    g = fpjit.simulate(gradient, "e5m2")
    torch.testing.assert_close(y, a @ w.T + layer.bias)
    torch.testing.assert_close(x.grad, g @ w)
    torch.testing.assert_close(layer.weight.grad, g.T @ a)
    torch.testing.assert_close(layer.bias.grad, gradient.sum(0))
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_autocast_chooses_the_products_dtype():
    layer = Linear(40, 7, weights="mxfp4", gradients="e5m2")
    with torch.autocast("cpu"):
        y = layer(torch.randn(6, 40))
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def stateful_network():
    delayed = fpjit.ScalingState("e4m3", window=2)
    noisy = fpjit.ScalingState(STOCHASTIC, window=3)
    return convert(network(), weights=STOCHASTIC + ",bias=5", activations=delayed, gradients=noisy)


def step(model, x, run=None):
    model.zero_grad()
    (run or model)(x).square().sum().backward()
    return model[0].weight.grad.clone()


def test_training_resumes_from_a_file_with_the_same_bits():
    model, resumed, x = stateful_network(), stateful_network(), torch.randn(6, 40)
    for size in (1, 9, 3):
        step(model, size * x)
    assert model[0].gradients.scaling.count == model[2].activations.scaling.count == 3
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    for _ in range(3):
        assert torch.equal(step(resumed, x), step(model, x))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_bit(is_reentrant):
    model = stateful_network()
    twin, x = copy.deepcopy(model), torch.randn(6, 40, requires_grad=True)
    for size in (1, 9, 3, 1):
        found = step(twin, size * x, lambda x: checkpoint(twin, x, use_reentrant=is_reentrant))
        assert torch.equal(found, step(model, size * x))
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_backward_pass_may_outlive_its_layer():
    x = torch.randn(6, 40, requires_grad=True)
    y = Linear(40, 7, gradients=fpjit.ScalingState("e5m2"))(x)
    gc.collect()
    y.sum().backward()
    assert x.grad.any()


def test_each_layer_and_role_draws_differently_and_repeatably():
    pattern = FakeQuantize(STOCHASTIC, seed=3)
    models = [convert(network(), weights=pattern, gradients=pattern) for _ in range(2)]
    first, second = ([m.seed for m in each.modules() if hasattr(m, "seed")] for each in models)
    assert first == second and len(set(first)) == 4 and pattern.seed == 3


def test_gpt2_keeps_its_parameters_ties_and_checkpoints():
    model, tokens = gpt2(), torch.randint(50, (2, 9))
    parameters, expected = list(model.parameters()), copy.deepcopy(model)
    assert convert(model, weights="mxfp4", skip="*.attn") is model
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert model.lm_head.weight is model.transformer.wte.weight and not model.lm_head.training
    model.load_state_dict(expected.state_dict())
    for layer in (expected.transformer.h[0].mlp.c_fc, expected.transformer.h[0].mlp.c_proj):
        layer.weight.data = fpjit.simulate(layer.weight.T, "mxfp4").T.contiguous()
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits)
    convert(model, weights="mxfp4", also="lm_head", skip="*.attn")
    expected.lm_head.weight.data = fpjit.simulate(expected.lm_head.weight, "mxfp4")
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits)


@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_packed_gpt2_matches_the_fake_quantized(activations):
    plain, tokens = gpt2(), torch.randint(50, (2, 9))
    simulated = convert(copy.deepcopy(plain), weights="mxfp4", activations=activations)
    direct = pack(copy.deepcopy(plain), weights="mxfp4", activations=activations)
    for packed in (direct, pack(copy.deepcopy(simulated))):
        torch.testing.assert_close(packed(tokens).logits, simulated(tokens).logits)
        assert sum(isinstance(x, fpjit.torch.PackedWeight) for x in packed.parameters()) == 4
        assert torch.equal(packed.transformer.wte.weight, plain.transformer.wte.weight)
    assert (direct(tokens).logits - plain(tokens).logits).abs().max() > 1e-3


def test_packing_frees_the_weights():
    model = nn.Sequential(nn.Linear(256, 128))
    weight = weakref.ref(model[0].weight)
    pack(model, weights="mxfp4")
    gc.collect()
    assert weight() is None and model[0].weight.nbytes < 1.01 * 256 * 128 * 4.25 / 8


def test_shared_layers_and_tied_weights_stay_so():
    shared, tied = nn.Linear(32, 32), nn.Linear(32, 32)
    tied.weight = shared.weight
    model = convert(nn.Sequential(shared, tied, shared), weights="mxfp4")
    assert model[0] is model[2] and model[0].weight is model[1].weight
    for packed in (pack(model), copy.deepcopy(model)):
        assert packed[0] is packed[2] and packed[0].weight is packed[1].weight


def test_packing_keeps_what_training_chose():
    delayed = fpjit.ScalingState("e4m3", in_time=False)
    model, x = convert(network(), weights=delayed, skip=["2"]), torch.randn(6, 40)
    model(x)
    expected = model.eval()(x)
    torch.testing.assert_close(pack(model)(x), expected)
    assert [type(layer) for layer in model[::2]] == [PackedLinear, nn.Linear]


def test_a_second_call_packs_what_the_first_skipped():
    model = pack(pack(network(), weights="mxfp4", skip="2"), weights="mxfp8")
    assert [layer.weight.spec for layer in model[::2]] == [fpjit.Spec("mxfp4"), fpjit.Spec("mxfp8")]


def test_pytorchs_encoder_does_not_bypass_its_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 40, batch_first=True), 1).eval()
    x, options = torch.randn(2, 5, 32), {"src_key_padding_mask": torch.zeros(2, 5, dtype=bool)}
    expected = convert(model, weights="mxfp4")(x, **options)
    with torch.no_grad():
        torch.testing.assert_close(model(x, **options), expected)
        torch.testing.assert_close(pack(model)(x, **options), expected)


@pytest.mark.parametrize(
    "spec",
    ["nvfp4", "uint3:block=16,rule=minmax", "e3m1:bias=5,block=4x8", "mxfp4:rotate=8", "f16"],
)
def test_a_packed_layer_multiplies_and_saves_the_plain_codes(spec):
    q, bias, x = fpjit.quantize(torch.randn(21, 40), spec), torch.randn(21), torch.randn(2, 3, 40)
    layer, other = PackedLinear(q, bias), pack(nn.Linear(40, 21), weights=spec)
    torch.testing.assert_close(layer(x), x @ fpjit.dequantize(q).T + bias)
    assert_same_tensor(layer.weight.to_qtensor(), q)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    assert torch.equal(state["weight.codes"], q.codes)
    other.load_state_dict(state)
    assert torch.equal(other(x), layer(x))


def test_a_packed_layer_is_copied_pickled_and_cast():
    q, x = fpjit.quantize(torch.randn(21, 40).numpy(), "mxfp4"), torch.randn(6, 40)
    layer, file = PackedLinear(q, torch.randn(21)), io.BytesIO()
    torch.save(layer, file)
    assert q.codes.tobytes() in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (loaded, copy.deepcopy(layer), copy.deepcopy(layer).to("cpu")):
        assert torch.equal(other(x), layer(x))
    y = layer.to(torch.bfloat16)(x.bfloat16())
    expected = x.bfloat16().float() @ torch.tensor(fpjit.dequantize(q)).T + layer.bias
    torch.testing.assert_close(y, expected.bfloat16())
    assert layer.to("meta").weight.is_meta and layer.weight.spec == q.spec


def test_a_packed_layer_takes_any_shape_and_passes_gradients():
    q = fpjit.quantize(torch.randn(21, 40), "mxfp4")
    layer, plain = PackedLinear(q, torch.randn(21)), nn.Linear(40, 21)
    plain.load_state_dict({"weight": fpjit.dequantize(q), "bias": layer.bias})
    for x in (torch.randn(40), torch.randn(0, 40), torch.randn(40, 3, 2).permute(2, 1, 0)):
        gradient, found = torch.randn(*x.shape[:-1], 21), []
        for each in (layer, plain):
            y = each(x.requires_grad_())
            found.append((y, *torch.autograd.grad(y, (x, each.bias), gradient)))
        torch.testing.assert_close(*found)


def test_codes_that_do_not_fit_are_not_loaded():
    layer = pack(nn.Linear(40, 21, bias=False), weights="mxfp4")
    for state, cause in [
        (pack(nn.Linear(40, 21), weights="int4:block=32,scale=e8m0"), "saved codes are int4"),
        (pack(nn.Linear(40, 22), weights="mxfp4"), r"these have \(22, 20\)"),
        (nn.Linear(40, 21), 'Missing key.*"weight.codes"'),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            layer.load_state_dict(state.state_dict())


@pytest.mark.parametrize("change", [convert, pack])
def test_a_layer_keeps_its_own_forward_and_its_hooks(change):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.Sequential(Doubled(8, 8), nn.Linear(8, 4)), torch.randn(6, 8)
    model[1].register_forward_hook(lambda layer, inputs, y: -y)
    expected = copy.deepcopy(model)
    for layer in expected:
        layer.weight.data = fpjit.simulate(layer.weight, "e2m1:block=row")
    torch.testing.assert_close(change(model, weights="e2m1:block=row")(x), expected(x))
    assert isinstance(model[0], Doubled)


@pytest.mark.parametrize("change", [convert, pack])
def test_a_weight_that_cannot_be_rounded_stops_the_conversion(change):
    codes, widened, taken = (nn.Linear(4, 4) for _ in range(3))
    codes.weight = nn.Parameter(codes.weight.to(torch.float8_e4m3fn), requires_grad=False)
    for layer in (codes, widened):
        layer.register_buffer("weight_scale", torch.tensor(3.0))
    taken.activations = nn.ReLU()
    for layer, cause in [
        (nn.LazyLinear(4), "lazy"),
        (codes, "float8_e4m3fn, which may be another tool's codes"),
        (widened, "a weight_scale, and so holds another tool's codes"),
        (taken, "already has an attribute activations"),
    ]:
        model = nn.Sequential(nn.Linear(4, 4), layer)
        with pytest.raises(ValueError, match=f"1.weight cannot be rounded, since .*{cause}"):
            change(model, weights="e4m3")
        assert type(model[0]) is nn.Linear and type(model[0].weight) is nn.Parameter
        assert not isinstance(change(model, weights="e4m3", skip="1")[1], fpjit.torch.RoundingLayer)


def test_what_is_refused():
    q, clipping = fpjit.quantize(torch.ones(2, 4), "e4m3"), FakeQuantize("e2m1", clip=0.9)
    for kind, cause, call in [
        (TypeError, "must be a torch.nn.Module", lambda: convert({}, weights="e4m3")),
        (ValueError, "no weight left to round", lambda: convert(nn.ReLU(), weights="e4m3")),
        (ValueError, "'head', which matches", lambda: pack(network(), weights="f16", skip="head")),
        (TypeError, "patterns of names, not int", lambda: convert(network(), skip=[0])),
        (TypeError, "a spec is a Spec", lambda: Linear(4, 4, weights=4)),
        (ValueError, "for weights and activations", lambda: Linear(4, 4, gradients=clipping)),
        (ValueError, "no layer has a spec", lambda: pack(network())),
        (ValueError, "a residual has no codes", lambda: pack(network(), weights=clipping)),
        (TypeError, "must be a QTensor", lambda: PackedLinear(torch.ones(2, 4))),
        (ValueError, "must be a matrix", lambda: PackedLinear(fpjit.quantize([1], "e4m3"))),
        (ValueError, r"the shape \(2,\)", lambda: PackedLinear(q, torch.ones(3))),
        (ValueError, "needs rows of 4", lambda: PackedLinear(q)(torch.ones(5))),
    ]:
        with pytest.raises(kind, match=cause):
            call()


def test_one_state_cannot_serve_two_roles():
    state = fpjit.ScalingState("e4m3", window=4)
    for first, second in [(state, state), (FakeQuantize(state), state), [FakeQuantize(state)] * 2]:
        with pytest.raises(ValueError, match="weights and activations have the same ScalingState"):
            Linear(4, 4, weights=first, activations=second)
    layer = Linear(4, 4, weights=state, activations=copy.copy(state))
    with pytest.raises(ValueError, match="weights and gradients have the same"):
        layer.gradients = state
    layer.weights = state
    layer(torch.full((4,), 1e5))
    assert (state.count, state.amax[0]) == (1, layer.weight.abs().max().item())


def test_assignment_converts_as_the_constructor_does():
    layer, x = Linear(40, 7), torch.randn(6, 40)
    layer.weights, layer.activations = "mxfp4", torch.float8_e4m3fn
    layer.gradients = fpjit.ScalingState("e5m2")
    w, a = fpjit.simulate(layer.weight, "mxfp4"), fpjit.simulate(x, "e4m3")
    torch.testing.assert_close(layer(x), a @ w.T + layer.bias)
    layer(x).sum().backward()
    assert layer.gradients.scaling.count == 1
    with pytest.raises(ValueError, match="for weights and activations"):
        layer.gradients = FakeQuantize("e2m1", gradient="dge")
    layer.activations = None
    packed = pack(layer)
    torch.testing.assert_close(packed(x), x @ w.T + layer.bias)
    packed.activations = "e4m3"
    torch.testing.assert_close(packed(x), a @ w.T + layer.bias)
    with pytest.raises(AttributeError, match="no rounding for weights"):
        packed.weights = "mxfp8"


def test_a_packed_weight_says_how_to_decode_it():
    weight = PackedLinear(fpjit.quantize([[1, 2, 3]], "mxfp4")).weight
    assert isinstance(weight, fpjit.torch.PackedWeight)
    assert (weight.spec, weight.shape, weight.device.type) == (fpjit.Spec("mxfp4"), (1, 3), "cpu")
    assert fpjit.dequantize(weight.to_qtensor()).tolist() == [[1, 2, 3]]
    with pytest.raises(TypeError, match=r"to_qtensor\(\)"):
        fpjit.dequantize(weight)


@pytest.mark.parametrize("again", [convert, pack])
def test_a_role_that_is_left_out_stays_and_none_turns_it_off(again):
    plain, x = nn.Linear(40, 7), torch.randn(6, 40)
    w, a = fpjit.simulate(plain.weight, "mxfp4"), fpjit.simulate(x, "e2m1")
    both = convert(convert(plain, weights="mxfp4"), activations="e2m1")
    torch.testing.assert_close(again(both)(x), a @ w.T + plain.bias)
    torch.testing.assert_close(again(both, activations=None)(x), x @ w.T + plain.bias)
    torch.testing.assert_close(convert(both, weights=None)(x), plain(a))


@pytest.mark.parametrize("gradient", ["ste", "dge"])
@pytest.mark.parametrize("change", [convert, pack])
def test_forward_mode_agrees_with_the_backward_pass(change, gradient):
    rounding = FakeQuantize(fpjit.ScalingState("e2m1"), gradient=gradient)
    layer = change(nn.Linear(8, 3), weights="mxfp4", activations=rounding)
    bias = layer.bias.detach()

    def function(x, bias):
        x = fpjit.torch.fake_quantize(x, "e4m3", gradient=gradient)
        return torch.func.functional_call(layer, {"bias": bias}, x)

    x, tangents = torch.randn(8), (torch.randn(8), torch.randn(3))
    y, found = torch.func.jvp(function, (x, bias), tangents)
    slopes = torch.autograd.functional.jacobian(function, (x, bias))
    assert torch.equal(y, function(x, bias))
    torch.testing.assert_close(found, slopes[0] @ tangents[0] + slopes[1] @ tangents[1])


def test_a_layer_packed_in_inference_mode_passes_gradients():
    plain, x = nn.Linear(8, 3), torch.randn(8, requires_grad=True)
    with torch.inference_mode():
        layer = pack(plain, weights="f32")
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x)[0], plain.weight.sum(0))
