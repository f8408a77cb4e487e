"""The @ operator, and conversion to arrays."""

import io

import numpy as np
import pytest
import torch

import fpjit

W = [[1, 2], [3, -4]]


@pytest.mark.parametrize("make", [np.float32, torch.Tensor], ids=["numpy", "torch"])
def test_the_operator_is_matmul(make):
    x, q, batch = make([[1, 10]]), *(fpjit.quantize(make(w), "mxfp4") for w in (W, [W, W]))
    for found, expected in [
        (x @ q.T, [[21, -37]]),
        (q @ x[0], [21, -37]),
        ([1, 10] @ q, [31, -38]),
        (q @ q, [[7, -6], [-9, 22]]),
        (x @ fpjit.prepack(q.T), [[21, -37]]),
        (x @ batch.mT, [[[21, -37]]] * 2),
        (batch.mT @ x[0], [[31, -38]] * 2),
    ]:
        assert (type(found), found.dtype, found.tolist()) == (type(x), x.dtype, expected)
    with pytest.raises(ValueError, match="do not multiply"):
        make([1, 2, 3]) @ q


def test_nothing_becomes_an_array_of_objects():
    q = fpjit.quantize(W, "mxfp4")
    for tensor in (q, fpjit.prepack(q), fpjit.quantize([W, W], "mxfp4").mT):
        for convert in (np.asarray, lambda t: np.array([t]), lambda t: np.save(io.BytesIO(), t)):
            with pytest.raises(TypeError, match="fpjit.dequantize"):
                convert(tensor)
        with pytest.raises(TypeError):
            np.ones(2) * tensor
    assert fpjit.dequantize(fpjit.prepack(q)).tolist() == W


def test_a_swapped_batch_says_how_to_decode_it():
    with pytest.raises(TypeError, match=r"swap the last two axes of fpjit.dequantize\(q\)"):
        fpjit.dequantize(fpjit.quantize([W, W], "mxfp4").mT)
