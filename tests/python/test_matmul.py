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


@pytest.mark.parametrize(
    ("b", "options", "error", "cause"),
    [
        (A, {}, ValueError, "3 is not 2"),
        (np.ones((2, 3, 2)), {}, ValueError, "must be a matrix"),
        (2, {}, ValueError, "must be a matrix"),
        (B, {"beta": 1}, ValueError, "no out"),
        (B, {"alpha": "2"}, TypeError, "alpha"),
        (B, {"bias": [1, 2, 3]}, ValueError, "bias"),
        (B, {"to": "f16", "out": np.empty((2, 2))}, TypeError, "float64"),
    ],
)
def test_refuses(b, options, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.matmul(A, b, **options)
