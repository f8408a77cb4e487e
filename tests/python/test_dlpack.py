import gc
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_same, assert_same_tensor

import fpjit
from fpjit._dlpack import open_capsule


class Producer:
    """An array of a library that fpjit has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class ProducerWithNamespace(Producer):
    def __array_namespace__(self):
        return torch


@pytest.mark.parametrize("kind", [Producer, OldProducer])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_reads_any_producer(normal, kind, axes):
    x = normal(3, 5, 40)[..., ::-2].transpose(axes)
    q = fpjit.quantize(kind(x), "nvfp4")
    assert_same_tensor(q, fpjit.quantize(x, "nvfp4"), np.from_dlpack)
    y = fpjit.dequantize(q)
    assert isinstance(y, fpjit.Array)
    assert (y.shape, y.dtype, y.device) == (x.shape, "float32", "cpu")
    assert_same(np.from_dlpack(y), fpjit.simulate(x, "nvfp4"))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_no_axes_and_no_elements(shape):
    x = np.full(shape, 0.3)
    assert_same(np.from_dlpack(fpjit.simulate(Producer(x), "e2m1")), np.full(shape, 0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.int8])
def test_results_go_to_the_producers_library(dtype):
    y = fpjit.simulate(ProducerWithNamespace(torch.tensor([5.0, -8.0]).to(dtype)), "e2m1")
    assert y.dtype == dtype and y.float().tolist() == [4, -6]


def test_transposes_and_views(normal):
    x = normal(4, 64)
    q, expected = fpjit.quantize(Producer(x), "mxfp8"), fpjit.quantize(x, "mxfp8")
    assert_same_tensor(q.T, expected.T, np.from_dlpack)
    assert_same(q.to_numpy(), expected.to_numpy())
    wrapped = fpjit.QTensor.from_array(Producer(expected.T.to_torch()))
    assert_same(np.from_dlpack(wrapped.codes), expected.T.codes)


def test_writes_to_a_producer(normal):
    x, out = normal(2, 3, 4), Producer(np.zeros((3, 2, 4), np.float32).swapaxes(0, 1))
    assert fpjit.simulate(x, "e4m3", out=out) is out
    assert_same(out.array, fpjit.simulate(x, "e4m3"))
    out.array.flags.writeable = False
    assert_same(np.from_dlpack(fpjit.simulate(out, "e4m3")), out.array)
    with pytest.raises(ValueError, match="read-only"):
        fpjit.simulate(x, "e4m3", out=out)


def test_borrowed_memory_lives_as_long_as_it_is_used():
    x = np.float16([1, 2])
    alive = weakref.ref(x)
    q = fpjit.QTensor.from_array(Producer(x))
    del x
    assert alive() is not None and np.from_dlpack(fpjit.dequantize(q)).tolist() == [1, 2]
    del q
    gc.collect()
    assert alive() is None


class NarrowProducer(Producer):
    """Its bytes are a stream of codes, or with `is_padded`, one code each."""

    def __init__(self, data, shape, code, bits, is_padded):
        super().__init__(np.resize(data, shape))
        self.facts = code, bits, is_padded

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        tensor, managed = open_capsule(capsule)
        tensor.code, tensor.bits, is_padded = self.facts
        managed.flags |= 4 * is_padded
        return capsule


@pytest.mark.parametrize(("spec", "code"), [("e2m3", 15), ("e3m2", 16), ("e2m1", 17)])
@pytest.mark.parametrize("is_padded", [False, True])
def test_types_that_are_narrower_than_a_byte(normal, spec, code, is_padded):
    q = fpjit.quantize(3 * normal(15), spec)
    data = q.unpack() if is_padded else q.codes
    narrow = NarrowProducer(data, (3, 5), code, q.spec.bits, is_padded)
    for array in (narrow, Producer(fpjit.simulate(narrow, spec))):
        assert_same(np.from_dlpack(fpjit.dequantize(array)), fpjit.dequantize(q).reshape(3, 5))


def test_a_copy_of_the_scales_is_read_only(normal):
    q = fpjit.quantize(Producer(normal(2, 32)), "mxfp4")
    assert not np.from_dlpack(q.scales).flags.writeable and np.from_dlpack(q.codes).flags.writeable


def test_refuses():
    with pytest.raises(TypeError, match="type code 5"):
        fpjit.quantize(Producer(np.ones(2, complex)), "e4m3")
    with pytest.raises(ValueError, match="cannot be shared"):
        fpjit.quantize(Producer(np.ones(2, ">f4")), "e4m3")
    elsewhere = Producer(np.ones(2))
    elsewhere.__dlpack_device__ = lambda: (10, 0)
    with pytest.raises(ValueError, match="device type 10"):
        fpjit.quantize(elsewhere, "e4m3")
    with pytest.raises(BufferError, match="only be shared"):
        fpjit.simulate(Producer(np.ones(2)), "e4m3").__dlpack__(copy=True)
