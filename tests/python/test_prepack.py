import pickle

import numpy as np
import pytest
from helpers import assert_same
from test_gpu import GpuArray, fetch

import fpjit


def small_integers(*shape):
    return np.random.default_rng(1).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", "uint3:block=64,rule=minmax"])
def test_the_cpu_gives_the_same_bits(normal, spec):
    x, weights = normal(2, 3, 160), fpjit.quantize(normal(45, 160), spec).T
    prepacked = fpjit.prepack(weights)
    assert (prepacked.shape, prepacked.spec, prepacked.device) == ((160, 45), weights.spec, "cpu")
    assert_same(fpjit.matmul(x, prepacked), fpjit.matmul(x, weights))


def test_an_array_is_copied():
    x, weights = small_integers(2, 40), small_integers(40, 7)
    expected, prepacked = x @ weights, fpjit.prepack(weights)
    weights[:] = 0
    assert np.array_equal(fpjit.matmul(x, prepacked), expected)


def test_a_gpu_multiplies_by_it_in_a_call_and_in_a_kernel():
    x, weights = small_integers(3, 288), small_integers(45, 288)
    a = fpjit.quantize(GpuArray(x), "bf16")
    prepacked = fpjit.prepack(fpjit.quantize(GpuArray(weights), "mxfp4").T)
    assert prepacked.device == "cuda:0"
    assert np.array_equal(fetch(fpjit.matmul(a, prepacked)), x @ weights.T)
    program = f"%a = input bf16\n%b = input {prepacked.spec}\n%c = gemm %a, %b\noutput %c"
    kernel = fpjit.compile(program, device="cuda")
    assert np.array_equal(fetch(kernel(a=a, b=prepacked)), x @ weights.T)
    assert fpjit.schedules(a, prepacked)[0].startswith("narrow:tile=16x")


def test_what_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"must be a matrix, but its shape is \(4,\)"):
        fpjit.prepack(np.ones(4))
    prepacked = fpjit.prepack(np.ones((4, 4)))
    with pytest.raises(TypeError, match="cannot be saved"):
        pickle.dumps(prepacked)
    with pytest.raises(TypeError, match="out must be an array or a QTensor"):
        fpjit.matmul(np.ones((4, 4)), np.ones((4, 4)), out=prepacked)
    with pytest.raises(TypeError, match="Prepacked"):
        fpjit.save(tmp_path / "weights.safetensors", {"w": prepacked})
