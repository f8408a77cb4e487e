import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, assert_same_tensor

import fpjit

A, B = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[1, 0], [2, -1], [0.5, 4]])


@pytest.mark.parametrize(
    ("left", "right"),
    [("bf16", "mxfp4"), ("nvfp4", "nf4"), ("uint8:block=row,rule=minmax", "e3m1")],
)
def test_multiplies_the_decoded_operands(normal, left, right):
    a, b = fpjit.quantize(normal(2, 5, 70), left), fpjit.quantize(normal(9, 70), right).T
    expected = fpjit.dequantize(a, dtype="f64") @ fpjit.dequantize(b, dtype="f64")
    np.testing.assert_allclose(fpjit.matmul(a, b), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("a", "b"),
    [(A, B), (A[0], B), (A, B[:, 0]), (A[0], B[:, 0]), (A[:0], B), (A[:, :0], B[:0]), (B.T, A.T)],
)
def test_shapes_are_numpys(a, b):
    assert_same(fpjit.matmul(a, b), a @ b)


def test_alpha_beta_and_bias():
    bias = np.float32([10, 20])
    for out in (np.ones((2, 2), np.float32), np.ones((2, 2), ">f2").T):
        assert fpjit.matmul(A, B, alpha=2, beta=-3, bias=bias, out=out) is out
        np.testing.assert_equal(out, 2 * A @ B - 3 + bias)


def test_result_types():
    assert_same(fpjit.matmul(A, B, to="bf16"), (A @ B).astype(ml_dtypes.bfloat16))
    assert_same(fpjit.matmul(A, B, to=ml_dtypes.float8_e5m2), (A @ B).astype("float8_e5m2"))
    assert_same(
        fpjit.matmul(np.uint8([255, 255]), np.int8([127, 127]), to="int32"), np.int32(64770)
    )
    for spec in ("e5m2", "nvfp4", "mxfp4:round=stochastic"):
        expected = fpjit.quantize(A @ B, spec, seed=5)
        assert_same_tensor(fpjit.matmul(A, B, to=spec, seed=5), expected)


@pytest.mark.parametrize(("acc", "promote"), [("bf16", None), (np.float16, 8), ("e5m2", 4)])
def test_an_accumulator_rounds_at_each_step(normal, acc, promote):
    # Such products and sums are exact in f32, so ml_dtypes rounds only once.
    a, b = (np.round(16 * normal(*shape)) / 16 for shape in [(5, 40), (40, 7)])
    dtype = {"bf16": ml_dtypes.bfloat16, "e5m2": ml_dtypes.float8_e5m2}.get(acc, acc)
    total = running = np.zeros((5, 7), np.float32)
    for k in range(40):
        running = (running + np.outer(a[:, k], b[k])).astype(dtype).astype(np.float32)
        if (k + 1) % (promote or 40) == 0:
            total, running = total + running, np.zeros_like(running)
    assert_same(fpjit.matmul(a, b, acc=acc, promote=promote), total)
    assert not np.array_equal(total, a @ b)


def test_a_tensor_core_drops_what_lies_below_its_bits():
    a, b = (fpjit.quantize([256, small], "e4m3") for small in (2**-6, 1))
    assert fpjit.matmul(a, b) == 65536 + 2**-6
    assert fpjit.matmul(a, b, acc="h100-fp8") == 65536


@pytest.mark.parametrize("spec", ["mxfp8", "int8:block=32", "nvfp4", "e4m3:round=stochastic"])
def test_quantize_a_is_a_cast_before_the_product(normal, spec):
    x, w = normal(2, 3, 64), fpjit.quantize(normal(9, 64), "mxfp4").T
    for a in (x, x.swapaxes(1, 2).copy().swapaxes(1, 2)):
        expected = fpjit.matmul(fpjit.quantize(x, spec, seed=2), w, acc="f32")
        assert_same(fpjit.matmul(a, w, quantize_a=spec, acc="f32", seed=2), expected)


@pytest.mark.parametrize(
    ("b", "options", "error", "cause"),
    [
        (A, {}, ValueError, "3 is not 2"),
        (2, {}, ValueError, "each need an axis"),
        (B, {"acc": "h200"}, ValueError, "h100-fp8"),
        (B, {"acc": 16}, TypeError, "a Spec, a str or a dtype"),
        (B, {"promote": 32}, ValueError, "promote"),
        (B, {"acc": "bf16", "promote": 0}, ValueError, "promote must be from 1"),
        (B, {"quantize_a": "e9m9"}, ValueError, "e9m9"),
        (B, {"quantize_a": "e4m3:round=stochastic"}, ValueError, "seed"),
        (B, {"schedule": "fastest"}, ValueError, "fastest"),
        (B, {"schedule": 1}, TypeError, "schedule must be a str"),
        (B, {"beta": 1}, ValueError, "no out"),
        (B, {"alpha": "2"}, TypeError, "alpha"),
        (B, {"bias": [1, 2, 3]}, ValueError, "bias"),
        (B, {"to": "f16", "out": np.empty((2, 2))}, TypeError, "float64"),
    ],
)
def test_refuses(b, options, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.matmul(A, b, **options)
