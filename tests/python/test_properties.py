"""Seeded Hypothesis tests over shapes, strides and specs."""

import pickle

import ml_dtypes
import numpy as np
import torch
from helpers import assert_same, assert_same_tensor
from hypothesis import given, settings
from hypothesis import strategies as st

import fpjit

# Each new spec costs a few compilations.
few = settings(max_examples=30)

ROUNDINGS = ["even", "away", "half-up", "zero", "up", "down", "odd", "stochastic"]
PRESETS = ["e4m3", "e3m1", "mxfp4", "nvfp4", "uint3:block=2x5,rule=minmax"]

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 8, 0]), max_size=3).flatmap(
    lambda leading: st.just(()) | st.integers(0, 70).map(lambda last: (*leading, last))
)
seeds = st.integers(0, 2**64 - 1)
floats = st.builds("e{}m{}:nan=none".format, st.integers(1, 6), st.integers(0, 5))
integers = st.builds("int{}:bias={}".format, st.integers(2, 12), st.integers(0, 3))
formats = floats | integers | st.just("table:values=(-2,-0.5,0,0.25,1)")
blocks = st.sampled_from(["3", "16", "32", "2x8", "7x1", "row", "col", "tensor"])
scalings = st.sampled_from(
    ["scale=f32", "scale=bf16", "scale=e4m3,tensor_scale=yes"]
    + [f"scale=e8m0,rule={rule}" for rule in ("floor", "fit", "ceil")]
)
unscaled_specs = st.builds("{},round={}".format, formats, st.sampled_from(ROUNDINGS))
specs = (
    st.builds("{},block={},{}".format, unscaled_specs, blocks, scalings)
    | st.builds("uint{}:block={},rule=minmax".format, st.integers(2, 9), blocks)
    | unscaled_specs
)


@st.composite
def views(draw, shapes=shapes, dtypes=("f4", "f2", "f8", ">f4", ml_dtypes.bfloat16), back=True):
    """Normal numbers, with the axes in any order in memory, and any step along each."""
    shape, dtype = draw(shapes), draw(st.sampled_from(dtypes))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 2, -1, -3] if back else [1, 2])) for _ in shape]
    stored = [shape[axis] * abs(steps[axis]) for axis in order]
    whole = np.random.default_rng(draw(seeds)).standard_normal(stored).astype(dtype)
    return whole.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]


matrices = views(st.tuples(st.integers(1, 20), st.integers(1, 40)), ["f4"])


@given(views(), st.sampled_from(PRESETS))
def test_strides_and_rank_change_no_bit(x, spec):
    matrix = np.array(x, x.dtype.newbyteorder("=")).reshape(
        int(np.prod(x.shape[:-1])), x.shape[-1] if x.ndim else 1
    )
    found, expected = fpjit.quantize(x, spec), fpjit.quantize(matrix.copy(), spec)
    assert found.shape == x.shape
    assert_same(found.codes, expected.codes)
    assert_same(fpjit.dequantize(found), fpjit.dequantize(expected).reshape(x.shape))


@given(views(dtypes=["f4"], back=False), st.sampled_from(PRESETS))
def test_pytorch_gets_numpys_bits(x, spec):
    found = fpjit.quantize(torch.from_numpy(x), spec)
    assert_same_tensor(found, fpjit.quantize(x, spec), torch.Tensor.numpy)


@given(views(), st.sampled_from(PRESETS))
def test_out_may_be_any_view(out, spec):
    q = fpjit.quantize(out, spec)
    native = out.dtype.newbyteorder("=")
    assert_same(fpjit.dequantize(q, out=out).astype(native), fpjit.dequantize(q, dtype=native))


@few
@given(views(dtypes=["f4"]), specs, seeds)
def test_simulate_is_the_round_trip(x, spec, seed):
    q = fpjit.quantize(x, spec, seed=seed)
    assert_same(fpjit.simulate(x, spec, seed=seed), fpjit.dequantize(q))
    assert_same_tensor(pickle.loads(pickle.dumps(q)), q)


@few
@given(matrices, specs, seeds)
def test_the_parts_decode_by_the_formula(x, spec, seed):
    q = fpjit.quantize(x, spec, seed=seed)
    values = q.spec.values[q.unpack()]
    if q.spec.block:
        sizes = [size or extent for size, extent in zip(q.spec.block, x.shape, strict=True)]
        grid = np.ix_(*(np.arange(n) // size for n, size in zip(x.shape, sizes, strict=True)))
        zeros = 0 if q.zeros is None else q.zeros[grid].astype(np.float32)
        gain = 1 if q.tensor_scale is None else q.tensor_scale
        values = (values - zeros) * (q.scales[grid] * gain)
    assert_same(fpjit.dequantize(q), values)
    assert_same(fpjit.dequantize(q.T), values.T)


@few
@given(matrices, formats, st.sampled_from(["even", "up", "down"]))
def test_a_cast_picks_a_neighbour(x, name, rounding):
    values = np.sort(fpjit.Spec(name).values.astype(float))
    values = values[~np.isnan(values)]
    inside = np.clip(x, values[0], values[-1])
    below = values[np.searchsorted(values, inside, "right") - 1]
    above = values[np.searchsorted(values, inside, "left")]
    y = fpjit.simulate(x, f"{name},round={rounding}")
    if rounding == "even":
        np.testing.assert_equal(
            np.abs(y - inside.astype(float)), np.minimum(inside - below, above - inside)
        )
    else:
        np.testing.assert_equal(y, above if rounding == "up" else below)


@settings(max_examples=20)
@given(st.data(), specs, st.sampled_from(PRESETS))
def test_matmul_keeps_its_bound(data, left, right):
    m, k, n = (data.draw(st.integers(0, 40)) for _ in range(3))
    a = fpjit.quantize(data.draw(views(st.just((m, k)), ["f4"])), left, seed=1)
    b = fpjit.quantize(data.draw(views(st.just((n, k)), ["f4"])), right).T
    exact = [fpjit.dequantize(operand, dtype="f64") for operand in (a, b)]
    bound = (k + 8) * 2.0**-22 * (np.abs(exact[0]) @ np.abs(exact[1]))
    assert (np.abs(fpjit.matmul(a, b) - exact[0] @ exact[1]) <= bound).all()
