import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same, assert_same_tensor

import fpjit
from fpjit import ScalingState


def test_the_scale_follows_the_maximum():
    state = ScalingState("e4m3")
    assert (state.scale, state.scale_inv, state.count) == (1, 1, 0)
    for amax, scale in ((0, 1), (10, 32), (10000, 1 / 32), (np.inf, 1 / 32), (0, 1 / 32)):
        x = np.float32([0, -amax])
        q = state.quantize(x)
        kept = amax if np.isfinite(amax) else 0
        assert (state.scale, state.scale_inv, state.amax.tolist()) == (scale, 1 / scale, [kept])
        assert_same_tensor(q, fpjit.quantize(x, "e4m3", scales=1 / scale))


def test_the_margin_leaves_binades_free():
    state = ScalingState("e4m3", margin=2)
    state.quantize([10])
    assert (state.margin, state.scale) == (2, 8)


@pytest.mark.parametrize(
    ("window", "in_time", "phases"),
    [
        (1, True, [(True, True), (False, True), (False, True)]),
        (2, True, [(True, True), (True, True), (False, False)]),
        (1, False, [(True, False), (False, False), (False, False)]),
    ],
)
def test_warming_up_and_in_time(window, in_time, phases):
    state = ScalingState("e4m3", window=window, in_time=in_time)
    for count, phase in enumerate(phases):
        assert (state.count, state.warming_up, state.in_time) == (count, *phase)
        state.quantize([1])


def test_in_time_can_be_switched():
    state = ScalingState("e4m3")
    state.quantize([10])
    state.in_time = False
    assert not state.in_time and fpjit.dequantize(state.quantize([100])).tolist() == [14]
    state.in_time = True
    assert fpjit.dequantize(state.quantize([1024])).tolist() == [1024]


def test_a_delayed_cast_uses_the_window():
    state, scales = ScalingState("e4m3", window=2), []
    for amax in (100, 10, 1, 1, 1):
        state.quantize([amax])
        scales.append(state.scale)
    assert scales == [4, 32, 4, 32, 256]
    state.quantize([7])
    assert_same(state.amax, np.float32([7, 1]))


@pytest.mark.parametrize(
    "clone",
    [lambda s: ScalingState.restore(s.save()), lambda s: pickle.loads(pickle.dumps(s)), copy.copy],
)
def test_a_restored_state_carries_on(normal, clone):
    state = ScalingState("e5m2:round=stochastic", window=3, margin=1)
    for gain in (1, 50):
        state.quantize(gain * normal(8), seed=1)
    twin = clone(state)
    assert (twin.spec, twin.window, twin.margin, twin.count) == (state.spec, 3, 1, 2)
    for gain in (3, 0.01, 7, 1):
        x = gain * normal(2, 8)
        assert_same_tensor(twin.quantize(x, seed=2), state.quantize(x, seed=2))
        assert twin.save() == state.save()


def test_a_state_writes_out_and_the_transpose(normal):
    x, state = torch.from_numpy(normal(4, 6)), ScalingState("e4m3")
    q, turned = state.quantize(x, with_transpose=True)
    assert torch.equal(fpjit.dequantize(turned), fpjit.dequantize(q).T)
    assert state.quantize(4 * x, out=q) is q
    assert torch.equal(fpjit.dequantize(q), 4 * fpjit.dequantize(turned).T)


def test_threads_take_turns_at_a_state(normal):
    state, x = ScalingState("e4m3", window=4), normal(64, 64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(state.quantize, [x] * 200))
    assert state.count == 200 and (state.amax == np.abs(x).max()).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_best_log2_scale(dtype):
    assert fpjit.best_log2_scale(dtype([0.00098, 240]), "float8_143") == 0
    assert fpjit.best_log2_scale(dtype([2**-17, 57344]), "float8_152") == 0
    uniform = np.random.default_rng(1).uniform
    assert fpjit.best_log2_scale(uniform(32, 64, 1000).astype(dtype), "float8_143") < 0
    assert fpjit.best_log2_scale(uniform(2**-6, 2**-5, 1000).astype(dtype), "float8_143") > 0


def test_the_gradient_estimator_for_fp4():
    x = [0.31640625, 0.94921875, 1.578125, 2.203125, 2.84375, 3.46875, 4.09375, 4.75, 5.375, 6]
    expected = [0.5781, 0.2402, 0.2695, 0.3027, 0.2695, 1.8359, 0.2168, 0.6055, 0.4375, 0.2002]
    x = np.array(x, ml_dtypes.bfloat16)
    for signed in (x, -x):
        assert_same(fpjit.dge(signed, "e2m1"), np.array(expected, ml_dtypes.bfloat16))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, ml_dtypes.int4])
def test_the_gradient_estimator_of_integers_is_f32(dtype):
    slopes = fpjit.dge(np.array([1, 2, 5], dtype), "e2m1")
    assert slopes.dtype == np.float32
    np.testing.assert_allclose(slopes, [0.2, 0.2, 3], rtol=1e-5)


def test_the_gradient_estimator_takes_k_and_a_limit():
    out = np.empty(4, np.float32)
    assert fpjit.dge([0.125, 0.5, 3, 100], "int4", k=2, limit=7, out=out) is out
    np.testing.assert_allclose(out, [0.75**-0.5 / 2, 7, 0.5, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("work", "error", "cause"),
    [
        (lambda: ScalingState("e4m3", window=0), ValueError, "window"),
        (lambda: ScalingState("e4m3", margin=0.5), TypeError, "margin"),
        (lambda: ScalingState("e4m3", margin=2**32), ValueError, "margin"),
        (lambda: ScalingState("mxfp8"), ValueError, "block"),
        (lambda: ScalingState.restore("no state"), ValueError, "state"),
        (lambda: fpjit.best_log2_scale([1], "mxfp8"), ValueError, "scale"),
        (lambda: fpjit.dge([1], "mxfp8"), ValueError, "scale"),
        (lambda: fpjit.dge([1], "e2m1", k=0), ValueError, "k must be positive"),
        (lambda: fpjit.dge([1], "e2m1", limit=1e-60), ValueError, "limit must be positive"),
    ],
)
def test_refuses(work, error, cause):
    with pytest.raises(error, match=cause):
        work()
