"""Known results of MS-AMP, PopXL, ONNX, OCP MX, NVFP4 and QLoRA."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same

import fpjit

NAN, INF = np.nan, np.inf
BF16 = ml_dtypes.bfloat16
MS_AMP = "e2m1:rule=fit,round=half-up,block="
TOKENS = [
    [-0.01, 1.623, -2.874, 0.85],
    [0.48, -2.222, 3.699, -1.343],
    [-9.67, 24.67, -34.57, 18.88],
]
ROUNDED_TOKENS = [[-0.0, 1.5, -3, 0.75], [0.5, -2, 4, -1.5], [-8, 24, -32, 16]]

# The spec, the input, its scales, and its values after the round trip.
BLOCKS = {
    "MS-AMP's FP4 with one scale": (
        MS_AMP + "tensor",
        np.array(
            [[[0.001, 0.048, 0.0997], [0.1503, 0.2002, 0.2497], [0.2974, 0.30699, 0.4001]]], BF16
        ),
        [[0.125]],
        [[[0, 0.0625, 0.125], [0.125, 0.1875, 0.25], [0.25, 0.25, 0.375]]],
    ),
    "MS-AMP's FP4 by channel": (
        MS_AMP + "col",
        np.array(TOKENS, BF16).T.reshape(2, 2, 3),
        [[0.5, 1, 8]],
        np.transpose(ROUNDED_TOKENS).reshape(2, 2, 3),
    ),
    "MS-AMP's FP4 by token": (
        MS_AMP + "row",
        np.array(TOKENS, BF16),
        [[0.5], [1], [8]],
        ROUNDED_TOKENS,
    ),
    "the same as a transposed view": (
        MS_AMP + "row",
        np.array(TOKENS, BF16, order="F"),
        [[0.5], [1], [8]],
        ROUNDED_TOKENS,
    ),
    "the maximum keeps NaN": ("mxfp8", np.array([1, NAN], BF16), [[NAN]], [NAN, NAN]),
    "a bad block spoils no other": (
        "e2m1:block=2,scale=e8m0",
        np.float32([INF, 1, 3, 0.5]),
        [[NAN, 0.5]],
        [NAN, NAN, 3, 0.5],
    ),
    "a tiny maximum": ("e4m3:block=tensor", np.float32([2**-126, 0]), [[2**-127]], [2**-126, 0]),
    "all zeros": ("nvfp4", np.float32([0, 0]), [[2**-9]], [0, 0]),
    "scale code 0": ("mxfp4", np.float32([2**-127, 2**-128]), [[2**-127]], [2**-127, 2**-128]),
    "the maximum's own exponent": ("mxfp4", np.float32([5.5, 1]), [[1]], [6, 1]),
    "just below a power of two": ("mxfp4", np.float32([8 - 2**-21, 0.5]), [[1]], [6, 0.5]),
    "fit never clips": ("mxfp4:rule=fit", np.float32([7, 1]), [[2]], [8, 1]),
    "a subnormal scale": (
        "e2m1:block=16,scale=e4m3",
        np.float32([3 * 2**-7, 2**-9]),
        [[2**-8]],
        [3 * 2**-7, 2**-9],
    ),
}


@pytest.mark.parametrize("case", BLOCKS)
def test_blocks(case):
    spec, x, scales, values = BLOCKS[case]
    q = fpjit.quantize(x, spec)
    np.testing.assert_equal(q.scales.tolist(), scales)
    for y in (fpjit.dequantize(q), fpjit.simulate(x, spec)):
        np.testing.assert_equal(y.astype(float).tolist(), np.array(values, float).tolist())


@pytest.mark.parametrize("spec", ["float8_143", "float8_152"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_popxl_round_trips(spec, dtype):
    generator = np.random.default_rng(1)
    for shape in [(1,), (16,), (1, 5), (3, 4), (2, 9, 2, 1)]:
        x = generator.uniform(0, 1, shape).astype(dtype)
        for log2_scale in (-1, 0, 1):
            y = fpjit.dequantize(fpjit.quantize(x, spec, scales=2.0**-log2_scale), dtype=dtype)
            np.testing.assert_allclose(y, x, rtol=0.1, atol=0.06, strict=True)


def test_a_midpoint_rounds_each_way_half_the_time():
    x = np.full(40000, 1.125 * 2**-14, np.float32)
    codes, counts = np.unique(
        fpjit.quantize(x, "e5m2:round=stochastic", seed=1).unpack(), return_counts=True
    )
    assert codes.tolist() == [4, 5]
    assert abs(counts[0] - 20000) < 400  # Four standard deviations.


def test_integers_round_before_the_zero_point_is_added():
    assert fpjit.quantize(0.5, "int8", scales=1, zeros=1).unpack() == 1
    assert fpjit.quantize(45.5, "int8", scales=7).unpack() == 6


def test_a_transposed_view():
    x = np.float32([[1, 2], [3, 4]])
    assert fpjit.simulate(x.T, "e4m3").tolist() == [[1, 3], [2, 4]]
    assert fpjit.dequantize(fpjit.quantize(x, "e4m3").T).tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("spec", "published"),
    [
        ("nvfp4", 9.0),
        ("nvfp4:peak=(6,4)", 7.6),
        ("nvfp4:block=16x16", 12.4),
        ("nvfp4:round=stochastic,peak=5.647", 23.5),
    ],
)
def test_nvfp4_has_the_errors_published_with_quartet_ii(normal, spec, published):
    x = normal(2048, 2048)
    error = np.mean(np.square(fpjit.simulate(x, spec, seed=1) - x), dtype=np.float64)
    assert 1000 * error == pytest.approx(published, abs=0.1)


def test_nf4_has_qloras_values():
    negative = [-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453]
    negative += [-0.28444138169288635, -0.18477343022823334, -0.09105003625154495]
    positive = [0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224]
    positive += [0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1]
    values = np.float32([*negative, 0, *positive])
    assert_same(fpjit.Spec("nf4").values, values)
    assert fpjit.quantize(4 * values, "nf4").unpack().tolist() == list(range(16))
