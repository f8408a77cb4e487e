import numpy as np
import pytest
from helpers import assert_same, assert_same_tensor

import fpjit

STOCHASTIC = "e4m3:round=stochastic"


def test_a_number_means_one_block():
    q = fpjit.quantize([[1, 2], [4, 100]], "e2m1", scales=2)
    assert q.spec == fpjit.Spec("e2m1:block=tensor") and q.scales.tolist() == [[2]]
    assert fpjit.dequantize(q).tolist() == [[1, 2], [4, 12]]
    assert fpjit.simulate([[1, 2], [4, 100]], "e2m1", scales=2).tolist() == [[1, 2], [4, 12]]


@pytest.mark.parametrize(
    "scales",
    [
        [[2], [4], [8]],
        np.float32([2, 4, 8]),
        np.float32([8, 0, 4, 0, 2])[::-2],
        np.array([[2], [4], [8]]),
        np.array([2, 4, 8], ">f8"),
    ],
)
@pytest.mark.parametrize("scale", ["f32", "e8m0"])
def test_supplied_scales_come_in_any_form(scales, scale):
    q = fpjit.quantize(np.full((3, 2), 8.0), f"int8:block=row,scale={scale}", scales=scales)
    assert q.scales.tolist() == [[2], [4], [8]]
    assert q.unpack().tolist() == [[4, 4], [2, 2], [1, 1]]


def test_a_number_fills_a_grid():
    q = fpjit.quantize(np.ones((2, 40)), "mxfp4", scales=0.25)
    assert q.scale_codes.tolist() == [[125, 125]] * 2


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "int4:block=2x8,rule=minmax"])
def test_its_own_scales_give_a_tensor_again(normal, spec):
    x = normal(4, 40)
    q = fpjit.quantize(x, spec)
    parts = {"scales": q.scales, "zeros": q.zeros, "tensor_scale": q.tensor_scale}
    assert_same_tensor(fpjit.quantize(x, spec, **parts), q)
    assert_same(fpjit.simulate(x, spec, **parts), fpjit.dequantize(q))


def test_planes_that_the_spec_does_not_name_are_kept():
    q = fpjit.quantize([[-12, 18]], "int8:block=1", scales=3, zeros=[[-1, 5]], tensor_scale=2)
    assert_same(q.zeros, np.int8([[-1, 5]]))
    assert_same(q.tensor_scale, np.float32(2))
    assert q.to_numpy().tolist() == [[-3, 8]]
    assert fpjit.dequantize(q.T).tolist() == [[-12], [18]]
    assert fpjit.simulate(q, "e2m1").tolist() == [[-6, 6]]
    assert fpjit.matmul(q, [1, 1]).tolist() == [6]


def test_amax_and_transpose_come_with_the_cast(normal):
    x = normal(2, 16, 64)
    matrix = x.reshape(32, 64)
    q, turned, amax = fpjit.quantize(x, "mxfp8", with_transpose=True, with_amax=True)
    assert_same_tensor(q, fpjit.quantize(x, "mxfp8"))
    assert_same_tensor(turned, fpjit.quantize(matrix.T, "mxfp8"))
    assert_same(amax, np.abs(x).max())
    _, other = fpjit.quantize(matrix, "mxfp8", with_transpose="e5m2")
    assert_same_tensor(other, fpjit.quantize(matrix.T, "e5m2"))
    assert_same(fpjit.quantize([0.1, -1e300], "e4m3", with_amax=True)[1], 1e300)


def test_supplied_scales_turn_with_the_transpose(normal):
    q, turned = fpjit.quantize(normal(3, 5), "int8", scales=0.125, zeros=7, with_transpose=True)
    assert_same_tensor(turned, q.T)
    with pytest.raises(ValueError, match="blocks turned"):
        fpjit.quantize(normal(3, 5), "mxfp8", scales=1, with_transpose=True)


@pytest.mark.parametrize("spec", ["nvfp4", "int4:block=16"])
def test_a_supplied_tensor_scale_serves_both_ways(normal, spec):
    x = normal(32, 48)
    q, turned = fpjit.quantize(x, spec, tensor_scale=0.01, with_transpose=True)
    assert_same_tensor(q, fpjit.quantize(x, spec, tensor_scale=0.01))
    assert_same_tensor(turned, fpjit.quantize(x.T, spec, tensor_scale=0.01))
    _, plain = fpjit.quantize(x, spec, tensor_scale=0.01, with_transpose="e4m3")
    assert_same_tensor(plain, fpjit.quantize(x.T, "e4m3"))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_an_empty_tensor_has_its_tensor_scale_and_amax(shape):
    x = np.empty(shape)
    q, amax = fpjit.quantize(x, "nvfp4", with_amax=True)
    assert (q.tensor_scale, amax) == (1, 0)
    assert fpjit.quantize(x, "nvfp4", tensor_scale=3).tensor_scale == 3


def test_out_is_filled_and_returned(normal):
    x, out = normal(3, 40), fpjit.quantize(np.zeros((3, 40)), "nvfp4")
    assert fpjit.quantize(x, "nvfp4", out=out) is out
    assert_same_tensor(out, fpjit.quantize(x, "nvfp4"))
    half = np.empty(x.shape, np.float16)
    assert fpjit.dequantize(out, out=half) is half
    assert_same(half, fpjit.dequantize(out, dtype=np.float16))


def test_a_qtensor_is_an_input_too(normal):
    q = fpjit.quantize(normal(3, 40), "mxfp8")
    assert_same_tensor(fpjit.quantize(q, "nf4"), fpjit.quantize(fpjit.dequantize(q), "nf4"))


def test_the_seed_decides_and_is_never_remembered(normal):
    x = normal(256)
    first = fpjit.simulate(x, STOCHASTIC, seed=2**64 - 1)
    assert (fpjit.simulate(x, STOCHASTIC, seed=0) != first).any()
    assert_same(fpjit.dequantize(fpjit.quantize(x, STOCHASTIC, seed=np.uint64(2**64 - 1))), first)
    with pytest.raises(ValueError, match="needs a seed"):
        fpjit.simulate(x, STOCHASTIC)


@pytest.mark.parametrize(
    ("spec", "options", "error", "cause"),
    [
        (STOCHASTIC, {"seed": -1}, ValueError, "seed must be from 0"),
        (STOCHASTIC, {"seed": 2**64}, ValueError, "seed must be from 0"),
        (STOCHASTIC, {"seed": 1.5}, TypeError, "seed must be an integer"),
        ("e4m3", {"scales": [1, 2]}, ValueError, "has no block"),
        ("e4m3", {"scales": np.ones(2)}, ValueError, "shape"),
        ("e4m3", {"tensor_scale": 2}, ValueError, "needs a scaled spec"),
        ("e4m3", {"zeros": 1}, ValueError, "integer format"),
        ("mxfp4", {"scales": np.ones((2, 2))}, ValueError, r"shape \(2, 1\)"),
        ("mxfp4", {"scales": "2"}, TypeError, "scales must be"),
        ("int4", {"zeros": 128}, ValueError, "from -128 to 127"),
        ("uint8", {"zeros": 0.5}, ValueError, "integers from 0 to 255"),
        ("e4m3", {"out": np.empty((2, 3), np.uint8)}, TypeError, "uint8"),
        ("e5m2", {"out": fpjit.quantize(np.ones((2, 3)), "e4m3")}, ValueError, "out is e4m3"),
    ],
)
def test_refuses(spec, options, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.quantize(np.ones((2, 3)), spec, **options)


def test_dequantize_needs_a_dtype_that_exists():
    with pytest.raises(TypeError, match="dtype for e3m1"):
        fpjit.dequantize([1], dtype="e3m1")
    with pytest.raises(ValueError, match="scaled"):
        fpjit.dequantize([1], dtype="mxfp8")


def test_options_are_keyword_only():
    for function in (fpjit.quantize, fpjit.simulate, fpjit.dequantize, fpjit.matmul):
        with pytest.raises(TypeError, match="positional"):
            function([1], "e4m3", 1)
