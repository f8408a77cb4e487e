"""fpjit.torch: fake quantization, its gradients and seeds, and outlier clipping."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import run_python
from torch.utils.checkpoint import checkpoint

import fpjit
from fpjit.torch import FakeQuantize, clip_outliers, fake_quantize

STOCHASTIC = "e2m1:round=stochastic"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def slope(rounding, x):
    x = x.clone().requires_grad_()
    rounding(x).sum().backward()
    return x.grad


def test_the_package_alone_imports_no_torch():
    assert run_python("import sys, fpjit; print('torch' in sys.modules)").strip() == "False"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_simulates_and_passes_the_gradient_straight_through(dtype):
    x = torch.randn(40, 3, 2, dtype=dtype).permute(2, 1, 0).requires_grad_()
    y, gradient = fake_quantize(x, "mxfp4"), torch.randn(2, 3, 40, dtype=dtype)
    y.backward(gradient)
    assert y.dtype == dtype and torch.equal(y, fpjit.simulate(x, "mxfp4"))
    assert torch.equal(x.grad, gradient)


def test_specs_seeds_and_shapes_of_every_kind():
    x = torch.randn(50)
    assert torch.equal(fake_quantize(x, torch.bfloat16), x.bfloat16().float())
    for seed, given in [(2**64 - 1, 2**64 - 1), (2**64 - 2, torch.tensor(-2))]:
        found = fake_quantize(x, fpjit.Spec(STOCHASTIC), seed=given)
        assert torch.equal(found, fpjit.simulate(x, STOCHASTIC, seed=seed))
    for shape in [(), (0,), (3, 0), (0, 3), (1, 1, 1)]:
        assert slope(FakeQuantize("mxfp4", gradient="dge"), torch.ones(shape)).shape == shape


def test_the_number_of_pytorchs_threads_changes_no_bit():
    x, before = torch.randn(1024, 1024), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert torch.equal(fake_quantize(x, "mxfp4"), fpjit.simulate(x, "mxfp4"))
    finally:
        torch.set_num_threads(before)


def test_the_estimator_gives_the_published_values():
    x = torch.tensor([0.31640625, -0.94921875, 3.46875, -4.75, 6, 7])
    found = slope(lambda x: fake_quantize(x, "e2m1", gradient="dge"), x)
    assert found.tolist() == pytest.approx([0.5781, 0.2402, 1.8359, 0.6055, 0.2, 0], rel=0.01)


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "int4:block=col", "e3m2:block=2x8", "nf4"])
def test_the_estimator_sees_values_over_their_scales(spec):
    x = 100 * torch.randn(2, 3, 40)
    q, (rows, columns) = fpjit.quantize(x, spec), fpjit.Spec(spec).block
    scales = q.scales * (1 if q.tensor_scale is None else q.tensor_scale)
    scales = scales.repeat_interleave(rows or 6, 0).repeat_interleave(columns, 1)[:, :40]
    expected = fpjit.dge(x / scales.reshape(x.shape), q.spec.element, k=3, limit=2)
    assert torch.equal(slope(FakeQuantize(spec, gradient="dge", k=3, limit=2), x), expected)


def test_the_estimator_sees_a_delayed_scale():
    state, x = fpjit.ScalingState("e2m1", in_time=False), torch.randn(4, 40)
    state.quantize(torch.tensor([1.5]))
    assert torch.equal(slope(FakeQuantize(state, gradient="dge"), x), fpjit.dge(4 * x, "e2m1"))


def test_the_seed_advances_and_wraps():
    x, rounding = torch.randn(200), FakeQuantize(STOCHASTIC, seed=2**64 - 2)
    for seed in (2**64 - 2, 2**64 - 1, 0):
        assert rounding.seed == seed
        assert torch.equal(rounding(x), fpjit.simulate(x, STOCHASTIC, seed=seed))


def test_the_first_seed_comes_from_pytorchs_generator():
    first, second = FakeQuantize(STOCHASTIC), FakeQuantize(STOCHASTIC)
    torch.manual_seed(1)
    assert FakeQuantize("e2m1").seed is None
    assert FakeQuantize(STOCHASTIC).seed == first.seed != second.seed


def test_a_backward_hook_advances_it_too():
    x, rounding = torch.randn(4, requires_grad=True), FakeQuantize(STOCHASTIC, seed=0)
    x.register_hook(rounding)
    x.sum().backward()
    assert rounding.seed == 1


def delayed_and_stochastic(**options):
    return FakeQuantize(fpjit.ScalingState(STOCHASTIC, window=2), **options)


def test_delayed_scaling_is_the_scaling_states():
    rounding, state = delayed_and_stochastic(seed=0), fpjit.ScalingState(STOCHASTIC, window=2)
    for seed, size in enumerate([1, 100, 0.01, 1, 1]):
        x = size * torch.randn(3, 20)
        assert torch.equal(rounding(x), fpjit.dequantize(state.quantize(x, seed=seed)))
    assert rounding.scaling.save() == state.save()


def test_evaluation_records_no_maximum():
    rounding, x = FakeQuantize(fpjit.ScalingState("e4m3", window=1, in_time=False)), torch.randn(9)
    rounding(x)
    saved = rounding.scaling.save()
    evaluated = rounding.eval()(100 * x)
    assert rounding.scaling.save() == saved and torch.equal(evaluated, rounding.train()(100 * x))


def test_copies_and_a_state_dict_go_on_as_the_original_does():
    rounding, loaded, x = delayed_and_stochastic(), delayed_and_stochastic(), torch.randn(200)
    for size in (1, 8, 64):
        rounding(size * x)
    assert list(rounding.state_dict()) == ["seed", "scaling"]
    loaded.load_state_dict(rounding.state_dict())
    others = [loaded, copy.deepcopy(rounding), pickle.loads(pickle.dumps(rounding))]
    for _ in range(3):
        expected = rounding(x)
        assert all(torch.equal(other(x), expected) for other in others)


def test_loading_forgets_the_scales_of_earlier_seeds():
    rounding, x = delayed_and_stochastic(), torch.randn(200)
    saved = rounding.state_dict()
    rounding(x)
    rounding.load_state_dict(saved)
    rounding(64 * x)
    assert rounding.scaling.amax[0] == 64 * x.abs().max()


def test_a_state_dict_that_does_not_fit():
    rounding, saved = delayed_and_stochastic(), delayed_and_stochastic().state_dict()
    other = FakeQuantize(fpjit.ScalingState("e4m3:round=stochastic")).state_dict()
    for state, cause in [
        ({"seed": saved["seed"]}, 'Missing key.*"scaling"'),
        ({**saved, "more": saved["seed"]}, 'Unexpected key.*"more"'),
        ({**saved, "scaling": saved["scaling"][:30]}, "saved|cut short|spec"),
        (other, "the saved scaling state is for e4m3"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            rounding.load_state_dict(state)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_repeats_the_seed_and_the_scale(is_reentrant):
    plain, repeated = delayed_and_stochastic(seed=5), delayed_and_stochastic(seed=5)

    def checkpointed(x):
        return checkpoint(lambda x: repeated(x) ** 2, x, use_reentrant=is_reentrant)

    for size in (1, 1, 50, 1):
        x = size * torch.randn(200)
        assert torch.equal(slope(checkpointed, x), slope(lambda x: plain(x) ** 2, x))
    assert (repeated.seed, repeated.scaling.save()) == (9, plain.scaling.save())


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("spec", [STOCHASTIC, fpjit.ScalingState(STOCHASTIC, window=2)])
def test_a_rounding_may_run_many_times_before_one_backward_pass(spec, is_reentrant):
    def model(wrap):
        rounding = FakeQuantize(copy.deepcopy(spec), seed=5)

        def block(x):
            return rounding(3 * rounding(x)) ** 2

        return lambda x: wrap(block, x) + wrap(block, 20 * wrap(block, x))

    plain = model(lambda block, x: block(x))
    repeated = model(lambda block, x: checkpoint(block, x, use_reentrant=is_reentrant))
    for size in (1, 1, 5):
        x = size * torch.randn(200) / 100
        assert torch.equal(slope(repeated, x), slope(plain, x))


def sorted_bounds(lines, quantile):
    count, lines = lines.shape[1], np.sort(lines)
    high = min(math.floor(quantile * count), count - 1)
    return lines[:, [math.floor((1 - quantile) * count)]], lines[:, [high]]


@pytest.mark.parametrize("quantile", [0.5, 0.7, 0.9, 0.99, 1])
@pytest.mark.parametrize("over", ["tensor", "row", "col"])
def test_clipping_follows_the_sorted_values(over, quantile):
    x = torch.randn(2, 5, 100)
    as_lines = {
        "tensor": lambda values: values.numpy().reshape(1, -1),
        "row": lambda values: values.numpy().reshape(10, 100),
        "col": lambda values: values.numpy().reshape(10, 100).T,
    }[over]
    clipped, residual = clip_outliers(x, quantile, over=over)
    expected = np.clip(as_lines(x), *sorted_bounds(as_lines(x), quantile))
    assert np.array_equal(as_lines(clipped), expected) and torch.equal(residual, x - clipped)


def test_the_indexes_are_computed_in_f64():
    # (1 - 0.9) * 10 is just under 1 in f64, and just over it in f32.
    clipped, _ = clip_outliers(torch.arange(10, dtype=torch.bfloat16), 0.9)
    assert (clipped.min(), clipped.max()) == (0, 9)


def test_nan_sorts_last_and_spoils_no_other_value():
    nan, inf = math.nan, math.inf
    x = torch.tensor([-nan, 5, -inf, 1, 2, 3, 4, inf])
    for quantile, clipped, residual in [
        (0.7, [nan, 5, 2, 2, 2, 3, 4, 5], [nan, 0, -inf, -1, 0, 0, 0, inf]),
        (1, x, [nan, 0, 0, 0, 0, 0, 0, 0]),
    ]:
        np.testing.assert_array_equal(clip_outliers(x, quantile), [clipped, residual])


def test_clipping_empty_tensors_and_scalars():
    for shape in [(), (0,), (3, 0), (0, 3), (1,)]:
        for over in ("tensor", "row", "col"):
            clipped, residual = clip_outliers(torch.ones(shape), 0.9, over=over)
            assert torch.equal(clipped, torch.ones(shape)) and not residual.any()


def test_the_gradient_goes_to_the_part_that_holds_the_value():
    x = torch.arange(8.0)
    assert slope(lambda x: clip_outliers(x, 0.75)[0], x).tolist() == [0, 0, 1, 1, 1, 1, 1, 0]
    assert slope(lambda x: clip_outliers(x, 0.75)[1], x).tolist() == [1, 1, 0, 0, 0, 0, 0, 1]


def test_a_module_adds_the_residual_back_unrounded():
    x, spec = torch.randn(4, 100), "e2m1:block=row"
    x[:, 0] = 1000
    clipped, residual = clip_outliers(x, 0.97, over="row")
    found = FakeQuantize(spec, clip=0.97, clip_over="row")(x)
    assert torch.equal(found, fpjit.simulate(clipped, spec) + residual)
    assert (found - x).norm() < (fpjit.simulate(x, spec) - x).norm() / 5


def test_what_is_refused():
    x = torch.ones(32)
    for kind, cause, call in [
        (TypeError, "must be a tensor, not ndarray", lambda: fake_quantize(x.numpy(), "e4m3")),
        (TypeError, "not torch.int32", lambda: fake_quantize(x.int(), "e4m3")),
        (ValueError, "e9m9", lambda: fake_quantize(x, "e9m9")),
        (ValueError, "seed", lambda: fake_quantize(x, STOCHASTIC)),
        (ValueError, "seed must be from 0", lambda: FakeQuantize(STOCHASTIC, seed=-1)),
        (TypeError, "must be an int64", lambda: fake_quantize(x, STOCHASTIC, seed=x)),
        (ValueError, "'ste' or 'dge'", lambda: FakeQuantize("e4m3", gradient="soft")),
        (ValueError, "k must be positive", lambda: fake_quantize(x, "e2m1", gradient="dge", k=0)),
        (ValueError, "or rotation", lambda: FakeQuantize("mxfp4:rotate=32", gradient="dge")),
        (ValueError, "from 0.5 to 1", lambda: clip_outliers(x, 0.4)),
        (ValueError, "from 0.5 to 1", lambda: FakeQuantize("e2m1", clip=math.nan)),
        (TypeError, "must be a number", lambda: clip_outliers(x, "0.9")),
        (ValueError, "'tensor', 'row' or 'col'", lambda: clip_outliers(x, 0.9, over="token")),
    ]:
        with pytest.raises(kind, match=cause):
            call()
