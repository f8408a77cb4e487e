import pickle

import numpy as np
import pytest
from helpers import assert_same, assert_same_tensor

import fpjit

LINEAR = """
type act = e3m1:bias=5,block=32,scale=e8m0
%x = input f32
%w = input mxfp4
%s = scale %x for act
%q = cast %x to act with %s
%y = gemm %q, %w.T
output %y
"""
SCALED = """
%x = input f32
%gain = parameter
%y = mul %x, %gain
%q = cast %y to mxfp4:round=stochastic
output %y
output %q
"""


def test_takes_operands_by_name(normal):
    kernel = fpjit.compile(LINEAR)
    assert kernel.inputs == {"x": fpjit.Spec("f32"), "w": fpjit.Spec("mxfp4")}
    assert (kernel.parameters, list(kernel.outputs), kernel.device) == ((), ["y"], "cpu")
    w = fpjit.quantize(normal(7, 64), "mxfp4")
    for x in (normal(3, 64), normal(64, 5).T):
        expected = fpjit.matmul(fpjit.quantize(x, "e3m1:bias=5,block=32,scale=e8m0"), w.T)
        np.testing.assert_allclose(kernel(w=w, x=x), expected, atol=1e-4)


def test_parameters_seeds_and_several_outputs(normal):
    kernel, x = fpjit.compile(SCALED), normal(2, 40)
    for gain, seed in ((2, 1), (-0.5, 2)):
        results = kernel(x=x, gain=gain, seed=seed)
        assert_same(results["y"], gain * x)
        expected = fpjit.quantize(gain * x, "mxfp4:round=stochastic", seed=seed)
        assert_same_tensor(results["q"], expected)


def test_lists_are_cast_to_their_inputs_specs():
    assert fpjit.compile(LINEAR)(x=[1, 2], w=[[5.5, 1]]).tolist() == [[8]]


def test_out(normal):
    x, y = normal(2, 3, 8), np.empty((2, 3, 8), np.float32)
    assert fpjit.compile(SCALED)(x=x, gain=2, seed=0, out={"y": y})["y"] is y
    assert_same(y, 2 * x)
    assert fpjit.compile("%self = input f32\n%y = neg %self\noutput %y")(self=y, out=y) is y
    assert_same(y, -2 * x)


def test_source_and_pickle(normal):
    kernel, x = fpjit.compile(SCALED), normal(1, 8)
    copy = pickle.loads(pickle.dumps(kernel))
    assert "define " in kernel.source and copy.source == kernel.source
    assert_same(copy(x=x, gain=2, seed=0)["y"], 2 * x)


@pytest.mark.parametrize(
    ("ir", "options", "error", "cause"),
    [
        ("%x = input f32\noutput %y", {}, ValueError, "^line 2, column 8: [^:]*%y"),
        ("%seed = input f32\noutput %seed", {}, ValueError, "rename %seed"),
        (SCALED.encode(), {}, TypeError, "must be a str"),
        (SCALED, {"device": "tpu"}, ValueError, "tpu"),
    ],
)
def test_refuses_programs(ir, options, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.compile(ir, **options)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"z": 1}, TypeError, "z is unknown"),
        ({"x": np.ones(4, np.float16)}, ValueError, "it is f16, but the graph has f32"),
        ({"gain": [1]}, TypeError, "gain must be a number"),
        ({"seed": None}, ValueError, "needs a seed"),
        ({"out": np.ones(4, np.float32)}, TypeError, "dict"),
        ({"out": {"z": None}}, ValueError, "not z"),
        ({"out": {"y": np.ones(5, np.float32)}}, ValueError, "shape"),
    ],
)
def test_refuses_calls(options, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.compile(SCALED)(**{"x": np.ones(4, np.float32), "gain": 1, "seed": 0, **options})


def test_names_what_is_missing():
    with pytest.raises(TypeError, match="x is missing and w is missing"):
        fpjit.compile(LINEAR)()


def test_an_input_may_have_a_supplied_tensor_scale(normal):
    q = fpjit.quantize(normal(3, 8), "int4:block=4", zeros=1, tensor_scale=0.25)
    kernel = fpjit.compile(
        "%q = input int4:block=4,zeros=supplied,tensor_scale=supplied\n%y = neg %q\noutput %y"
    )
    codes = (q.unpack().astype(np.int8) << 4) >> 4
    assert_same(kernel(q=q), -((codes - 1) * (q.scales.repeat(4, axis=1) * np.float32(0.25))))
