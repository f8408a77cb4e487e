"""Operands of any rank. Their values are small integers, so every order of summation is exact."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers import assert_same, assert_same_tensor
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import fpjit


def integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def swapped(x):
    """The same values, with each matrix stored transposed."""
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2) if x.ndim > 1 else x


def quantized(x, spec="e4m3:block=4,scale=e8m0"):
    return fpjit.quantize(x, spec)


FORMS = {
    "dense": lambda x: x,
    "swapped": swapped,
    "fortran": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "with gaps": lambda x: x.repeat(2, axis=0).repeat(2, axis=-1)[::2][..., ::2],
    "big-endian": lambda x: x.astype(">f4"),
    "torch": lambda x: torch.from_numpy(swapped(x)),
    "quantized": quantized,
    "with zero points": lambda x: fpjit.quantize(x, "uint5", scales=0.5, zeros=9),
    "quantized.mT": lambda x: quantized(x.swapaxes(-1, -2)).mT if x.ndim > 1 else quantized(x),
}
forms = st.sampled_from(list(FORMS))


@settings(max_examples=200)
@given(
    mutually_broadcastable_shapes(
        signature=np.matmul.signature, max_dims=3, min_side=0, max_side=5
    ),
    forms,
    forms,
)
def test_any_shapes_and_layouts_multiply_as_in_numpy(shapes, left, right):
    a, b = (integers(*shape) for shape in shapes.input_shapes)
    found = np.asarray(fpjit.matmul(FORMS[left](a), FORMS[right](b)))
    assert found.shape == shapes.result_shape
    np.testing.assert_array_equal(found, a @ b)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 3, 4, 5), (2, 3, 5, 6)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((4, 5), (3, 5, 6)),
        ((3, 4, 5), (1, 5, 6)),
        ((5,), (2, 3, 5, 6)),
        ((2, 3, 4, 5), (5,)),
    ],
)
def test_each_kind_of_batch(a, b, form):
    a, b = integers(*a), integers(*b)
    np.testing.assert_array_equal(np.asarray(fpjit.matmul(FORMS[form](a), FORMS[form](b))), a @ b)


@pytest.mark.parametrize(
    "form",
    [FORMS[name] for name in ("dense", "swapped", "reversed", "quantized", "quantized.mT")]
    + [lambda x: x[..., ::-1], lambda x: np.broadcast_to(x[0], x.shape)],
)
def test_stacked_matrices_are_not_copied(form):
    large, column, rows = form(integers(8, 256, 256)), integers(256, 1), integers(8, 1, 256)
    for a, b in [(large, column), (rows, large), (large, column[:, 0])]:
        fpjit.matmul(a, b)
        tracemalloc.start()
        fpjit.matmul(a, b)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 256 * 256


def test_options_serve_every_matrix():
    a, b, bias = integers(3, 4, 8), integers(3, 8, 6), integers(6)
    for out in (integers(3, 4, 6), swapped(integers(3, 4, 6))):
        expected = 2 * a @ b - out + bias
        assert fpjit.matmul(a, b, alpha=2, beta=-1, bias=bias, out=out) is out
        np.testing.assert_array_equal(out, expected)
    for spec in ("mxfp4", "e3m1:round=stochastic", "int4:block=2x3"):
        expected = fpjit.quantize(a @ b, spec, seed=1)
        assert_same_tensor(fpjit.matmul(a, b, to=spec, seed=1), expected)
    rounded = fpjit.simulate(a / 3, "e2m1:block=4,scale=e8m0")
    assert_same(fpjit.matmul(a / 3, b, quantize_a="e2m1:block=4,scale=e8m0"), rounded @ b)


def test_a_tensor_scale_serves_every_matrix():
    a, b = integers(2, 1, 4, 16), fpjit.quantize(integers(3, 6, 16), "nvfp4")
    expected = a @ fpjit.dequantize(b).swapaxes(1, 2)
    np.testing.assert_allclose(fpjit.matmul(a, b.mT), expected, atol=1e-4)
    assert fpjit.matmul(a[:0], b.mT, to="nvfp4").tensor_scale == 1


def test_blocks_may_cross_matrices_only_if_b_is_one_matrix():
    a, b = integers(2, 3, 8), integers(2, 8, 4)
    tall = fpjit.quantize(a, "e4m3:block=2x8,scale=e8m0")
    np.testing.assert_array_equal(fpjit.matmul(tall, b[0]), a @ b[0])
    assert_same_tensor(
        fpjit.matmul(swapped(a), b[0], to="nvfp4"), fpjit.quantize(a @ b[0], "nvfp4")
    )
    for batch in (b, integers(5, 1, 8, 4)):
        with pytest.raises(ValueError, match="cross"):
            fpjit.matmul(tall, batch)
    with pytest.raises(ValueError, match="cross"):
        fpjit.matmul(a, b, to="nvfp4")


def test_refuses():
    with pytest.raises(ValueError, match=r"\(2, 3, 4\) and \(3, 4, 5\) do not broadcast"):
        fpjit.matmul(integers(2, 3, 4), integers(3, 4, 5))
    with pytest.raises(ValueError, match="4 is not 5"):
        fpjit.matmul(integers(2, 3, 4), quantized(integers(2, 4, 5)).mT)
    with pytest.raises(ValueError, match="two axes"):
        _ = quantized(integers(4)).mT
    with pytest.raises(TypeError, match="q.mT is only for products"):
        fpjit.dequantize(quantized(integers(2, 3, 4)).mT)
