import copy
import pickle
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same

import fpjit
from fpjit import Spec


def test_describes_a_novel_format():
    spec = Spec("e3m1:bias=5")
    assert (spec.bits, spec.exponent_bits, spec.mantissa_bits, spec.bias) == (5, 3, 1, 5)
    assert (spec.min, spec.max, spec.least_positive, spec.least_normal) == (-6, 6, 2**-5, 2**-4)
    assert (spec.block, spec.scale, spec.element) == (None, None, spec)
    assert spec.is_signed and not (spec.is_integer or spec.has_nan or spec.has_infinity)


def test_describes_scaling():
    spec = Spec("nvfp4:round=stochastic")
    assert (spec.block, spec.scale, spec.element.max) == ((1, 16), Spec("e4m3"), 6)
    assert spec.has_tensor_scale and spec.is_stochastic and not spec.has_zeros
    assert Spec("uint4:block=row,rule=minmax").has_zeros
    blocks = [Spec(f"int8:block={name}").block for name in ("row", "col", "tensor", "4x8")]
    assert blocks == [(1, None), (None, 1), (None, None), (4, 8)]


def test_values_are_indexed_by_code():
    positive = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert_same(Spec("mxfp4").values, np.float32(positive + [-0.0, *(-v for v in positive[1:])]))
    assert Spec("int3").values.tolist() == [0, 1, 2, 3, -4, -3, -2, -1]
    np.testing.assert_equal(Spec("table:values=(-1,0.25,3)").values, [-1, 0.25, 3, np.nan])
    np.testing.assert_equal(Spec("f16").values, np.arange(2**16, dtype="u2").view("f2"))
    assert Spec("tf32").values[127 << 10] == 1
    with pytest.raises(ValueError, match="too many"):
        _ = Spec("f32").values


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("f32", [np.float32, np.dtype(">f4"), torch.float32, " FP32 "]),
        ("f64", [float, np.float64, torch.double]),
        ("bf16", [ml_dtypes.bfloat16, torch.bfloat16, "e8m7"]),
        ("e4m3", [ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn, Spec("e4m3")]),
        ("e2m1", [np.dtype(ml_dtypes.float4_e2m1fn), torch.float4_e2m1fn_x2]),
        ("int4", [ml_dtypes.int4]),
    ],
)
def test_spellings_give_one_spec(text, others):
    assert {Spec(other) for other in others} == {Spec(text)}


def test_prints_and_pickles():
    spec = Spec("e2m2:block=16,scale=(ue5m3:bias=20)")
    assert Spec(str(spec)) == eval(repr(spec)) == spec != Spec("e2m2")
    assert pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec) == spec


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ("e4m3:colour=red", ValueError, "colour"),
        ("e9m3", ValueError, "e9m3"),
        ("e4m3\0:block=2", ValueError, "NUL"),
        (np.int64, TypeError, "int64"),
        (torch.complex64, TypeError, "complex64"),
        (8, TypeError, "a spec is"),
        (["e4m3"], TypeError, "a spec is"),
        (None, TypeError, "a spec is"),
    ],
)
def test_refuses(given, error, cause):
    with pytest.raises(error, match=cause):
        Spec(given)


def test_the_version_is_the_wheels():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert re.search(r'^version = "(.*)"', project, re.MULTILINE)[1] == fpjit.__version__
