"""Runs on whatever driver the environment names. Under ./dev test, that emulates two GPUs."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_same, assert_same_tensor

import fpjit
from fpjit import _c
from fpjit._foreign import foreign_place


class GpuArray:
    """A DLPack producer over the GPU's copy of `whole`, which `view` is a view of."""

    def __init__(self, whole, view=None, gpu=0):
        view = whole if view is None else view
        memory = foreign_place(None, _c.CUDA, gpu).upload(whole)
        address = memory._address + view.ctypes.data - whole.ctypes.data
        self.array = replace(memory, shape=view.shape, _strides=view.strides, _address=address)
        self.streams = []

    def __dlpack__(self, *, stream, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def fetch(array):
    kind, gpu = array.__dlpack_device__()
    assert kind == 2
    return foreign_place(None, _c.CUDA, gpu).download(array)


@pytest.mark.parametrize(("spec", "gpu"), [("nvfp4", 0), ("uint4:block=row,rule=minmax", 1)])
def test_casts_give_the_cpus_bits(normal, spec, gpu):
    x = normal(2, 3, 48)
    on_gpu = GpuArray(x, gpu=gpu)
    q, expected = fpjit.quantize(on_gpu, spec), fpjit.quantize(x, spec)
    assert q.device == f"cuda:{gpu}" and on_gpu.streams == [1]
    assert_same_tensor(q, expected, fetch)
    assert_same(fetch(fpjit.dequantize(q)), fpjit.dequantize(expected))
    copy = pickle.loads(pickle.dumps(q))
    assert copy.device == q.device
    assert_same_tensor(copy, expected, fetch)


def test_views(normal):
    x = normal(3, 4, 16)
    for view in (x[0], x.ravel()[1:65].reshape(4, 16), x[::-1, ::-1], x.swapaxes(0, 1), x[:0]):
        y = fpjit.simulate(GpuArray(x, view), "e4m3:round=stochastic", seed=3)
        assert_same(fetch(y), fpjit.simulate(view, "e4m3:round=stochastic", seed=3))


def test_saving_from_the_gpu(normal, tmp_path):
    x = normal(3, 4, 16)
    for name, place in [("cpu", lambda view: view), ("gpu", lambda view: GpuArray(x, view))]:
        tensors = {"q": fpjit.quantize(place(x[0]), "nvfp4").T, "x": place(x[::-1, ::-1])}
        fpjit.save(tmp_path / name, tensors)
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "cpu").read_bytes()


def test_numbers_go_to_the_gpu(normal):
    x = normal(4, 16)
    q, amax = fpjit.quantize(GpuArray(x), "int8", scales=0.125, zeros=3, with_amax=True)
    expected = fpjit.quantize(x, "int8", scales=0.125, zeros=3)
    assert_same_tensor(q, expected, fetch)
    assert_same(q.to_numpy(), expected.to_numpy())
    assert fetch(amax) == np.abs(x).max()


def test_matmul():
    a, b = np.float32([[1, 2], [3, 4]]), np.float32([[0.5, -1], [6, 2]])
    q = fpjit.quantize(GpuArray(b), "e2m1")
    assert_same(fetch(fpjit.matmul(GpuArray(a), q.T, bias=[1, 2])), a @ b.T + np.float32([1, 2]))


def test_batches_and_accumulators(normal):
    a, b = normal(2, 1, 3, 32), normal(3, 5, 32)
    q = fpjit.quantize(GpuArray(b), "mxfp8")
    expected = fpjit.matmul(a, fpjit.quantize(b, "mxfp8").mT, acc="bf16")
    assert_same(fetch(fpjit.matmul(GpuArray(a), q.mT, acc="bf16")), expected)
    swapped = b.swapaxes(1, 2)
    found = fpjit.matmul(GpuArray(b), GpuArray(b, swapped), acc="f16", promote=8)
    assert_same(fetch(found), fpjit.matmul(b, swapped, acc="f16", promote=8))


def test_tuning(normal):
    x = normal(16, 16)
    listed = fpjit.schedules((16, 16, 16), "f32", "f32", device="cuda")
    assert listed == fpjit.schedules(GpuArray(x), GpuArray(x)) != fpjit.schedules(x, x)
    winner = fpjit.tune(GpuArray(x), GpuArray(x), budget=0.1, quiet=True)[0]
    assert winner.is_winner and winner.schedule in listed
    found = fpjit.matmul(GpuArray(x), GpuArray(x), schedule=winner.schedule)
    np.testing.assert_allclose(fetch(found), x @ x, atol=1e-4)
    with pytest.raises(ValueError, match="device is cuda:1, but the arrays are on cuda:0"):
        fpjit.tune(GpuArray(x), GpuArray(x), device="cuda:1")


def test_kernels(normal):
    x = normal(2, 8)
    kernel = fpjit.compile("%x = input f32\n%y = neg %x\noutput %y", device="cuda")
    assert "__global__" in kernel.source
    assert_same(fetch(pickle.loads(pickle.dumps(kernel))(x=GpuArray(x))), -x)
    with pytest.raises(ValueError, match="kernel is on cuda:0, the arrays on cpu"):
        kernel(x=x)


def test_training_helpers(normal):
    ours, theirs = (fpjit.ScalingState("e4m3", window=2) for _ in range(2))
    for gain in (1, 100, 0.1):
        x = gain * normal(2, 16)
        assert_same_tensor(ours.quantize(GpuArray(x)), theirs.quantize(x), fetch)
    assert ours.save() == theirs.save()
    assert fpjit.best_log2_scale(GpuArray(x), "e2m1") == fpjit.best_log2_scale(x, "e2m1")
    np.testing.assert_allclose(fetch(fpjit.dge(GpuArray(x), "e2m1")), fpjit.dge(x, "e2m1"), 2e-5)


def test_refuses_two_devices(normal):
    x = normal(2, 2)
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        fpjit.matmul(GpuArray(x), GpuArray(x, gpu=1))
    with pytest.raises(ValueError, match="cuda:0 and cpu"):
        fpjit.simulate(GpuArray(x), "e4m3", out=x)


def test_bad_codes_and_zero_points_are_refused_as_on_the_cpu(normal):
    with pytest.raises(ValueError, match="one code of 4 bits"):
        fpjit.QTensor.from_array(GpuArray(np.uint8([1, 16])), "e2m1")
    for zeros in (0.5, 256, np.nan):
        with pytest.raises(ValueError, match="zeros must be integers from 0 to 255"):
            fpjit.quantize(
                GpuArray(normal(4)), "uint8", scales=1, zeros=GpuArray(np.float32([zeros]))
            )
