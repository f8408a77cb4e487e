import array
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, assert_same_tensor

import fpjit
from fpjit import QTensor

NARROW = [
    "bfloat16",
    *(name for name in ml_dtypes.__all__ if name.startswith("float")),
    *("int2", "uint2", "int4", "uint4"),
]
VIEWS = {
    "transposed": lambda x: x[0].T,
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "stepped": lambda x: x[0, ::2, 1::3],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (3, 2, 40)),
    "permuted": lambda x: x.transpose(2, 0, 1),
    "cropped": lambda x: x[:, 1:5],
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
    "no axes": lambda x: x[1, 1, 1, ...],
    "no rows": lambda x: x[:, :0],
    "no columns": lambda x: x[..., :0],
}


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("spec", ["e4m3", "mxfp4", "nvfp4", "uint3:block=col,rule=minmax"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_is_as_its_copy(normal, view, spec):
    x = VIEWS[view](normal(3, 6, 40))
    dense = np.array(x, np.float32, order="C")
    q = fpjit.quantize(x, spec)
    assert q.shape == x.shape
    assert_same_tensor(q, fpjit.quantize(dense, spec))
    assert_same(fpjit.simulate(x, spec), fpjit.dequantize(q))


@pytest.mark.parametrize("view", sorted(set(VIEWS) - {"broadcast", "misaligned"}))
def test_out_is_written_where_it_lies(normal, view):
    whole = np.zeros((3, 6, 40), np.float32)
    out = VIEWS[view](whole)
    x = normal(*out.shape)
    assert fpjit.simulate(x, "mxfp8", out=out) is out
    assert_same(out.astype(np.float32), fpjit.simulate(x, "mxfp8"))
    assert np.count_nonzero(whole) == (x.size if np.shares_memory(out, whole) else 0)


def test_views_that_fold_are_not_copied(normal):
    x = normal(8, 64, 512)
    for view in (x, x[::-1, ::-1], x[0].T, x[:, :, ::2], x[:, 3:4]):
        out = fpjit.quantize(view, "e4m3")
        again = peak_bytes(lambda view=view, out=out: fpjit.quantize(view, "e4m3", out=out))
        assert again < view.nbytes / 4


def test_in_place(normal):
    x = normal(5, 64)
    expected = fpjit.simulate(x, "mxfp4")
    assert_same(fpjit.simulate(x, "mxfp4", out=x), expected)
    with pytest.raises(ValueError, match="overlaps"):
        fpjit.simulate(x[:, 1:], "e4m3", out=x[:, :-1])


def test_lists_and_numbers_round_once():
    above_a_tie = 1.0625 + 2**-40
    assert_same(fpjit.simulate([[above_a_tie, 3], [True, -500]], "e4m3"), [[1.125, 3], [1, -448]])
    assert_same(fpjit.simulate(above_a_tie, "e4m3"), 1.125)
    assert_same(fpjit.simulate(np.float16(0.3), "e2m1"), np.float16(0.5))
    assert fpjit.simulate(range(5, 8), "e2m1").tolist() == [4, 6, 6]
    assert fpjit.quantize([], "mxfp4").shape == (0,)


def test_other_things_that_numpy_reads():
    assert_same(fpjit.simulate(array.array("f", [0.3]), "e2m1"), np.float32([0.5]))
    assert_same(fpjit.simulate(np.float32([0.3]).view(np.recarray), "e2m1"), np.float32([0.5]))


@pytest.mark.parametrize("dtype", ["f2", "f8", ">f2", ">f8", "i1", "u1", "i2", ">u2", "i4"])
def test_simulate_keeps_the_dtype(dtype):
    y = fpjit.simulate(np.array([0, 5, 100], dtype), "e3m1")
    assert_same(y, np.array([0, 4, 24], np.dtype(dtype).newbyteorder("=")))


@pytest.mark.parametrize("name", NARROW)
def test_ml_dtypes_convert_with_the_same_bits(name):
    spec = fpjit.Spec(name)
    codes = np.arange(2**spec.bits, dtype=f"u{-(-spec.bits // 8)}").reshape(2, -1)
    x = codes.view(getattr(ml_dtypes, name))
    q = QTensor.from_array(x)
    assert (q.spec, q.shape) == (spec, x.shape)
    assert_same(q.unpack(), codes)
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(fpjit.dequantize(x), x.astype(np.float32))
    packed = QTensor(spec, x.shape, q.codes)
    assert_same(packed.to_numpy(), x)
    assert_same(packed.T.to_numpy(), x.T)


@pytest.mark.parametrize("dtype", [ml_dtypes.float4_e2m1fn, ml_dtypes.int4, ml_dtypes.bfloat16])
def test_results_in_ml_dtypes(dtype):
    x = np.float32([[-6, -1, 0], [2, 3, 4]])
    assert_same(fpjit.dequantize(x, dtype=dtype), x.astype(dtype))
    assert_same(fpjit.simulate(x.astype(dtype), "e4m3"), x.astype(dtype))
    assert_same(fpjit.quantize(x, dtype, out=np.zeros((3, 2), dtype).T), x.astype(dtype))


def test_bytes_are_shared_both_ways(normal):
    x = normal(2, 3, 4).astype(ml_dtypes.float8_e5m2)
    assert np.shares_memory(QTensor.from_array(x).to_numpy(), x)
    q = fpjit.quantize(x, "e4m3")
    assert np.shares_memory(q.to_numpy(), q.codes) and q.to_numpy().shape == x.shape


@pytest.mark.parametrize(
    ("x", "error", "cause"),
    [
        (np.arange(3), TypeError, "int64"),
        (np.ones(3, bool), TypeError, "bool"),
        (np.ones(3, complex), TypeError, "complex"),
        (np.ones(3, np.longdouble), TypeError, "float128"),
        (np.array(["1"]), TypeError, "dtype"),
        (np.ma.masked_array([1.0], [True]), TypeError, "masked"),
        (["1.5"], TypeError, "real numbers"),
        ([1, None], TypeError, "real numbers"),
        ([[1, 2], [3]], ValueError, "regular"),
        ("1.5", TypeError, "not str"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_refuses_inputs(x, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.quantize(x, "e4m3")


@pytest.mark.parametrize(
    ("out", "error", "cause"),
    [
        (np.frombuffer(bytes(16), np.float32), ValueError, "read-only"),
        (np.empty((1, 4), np.float32), ValueError, "shape"),
        (np.lib.stride_tricks.as_strided(np.empty(1), (4,), (0,)), ValueError, "overlap"),
        ([0.0] * 4, TypeError, "not list"),
    ],
)
def test_refuses_outputs(out, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.simulate([1, 2, 3, 4], "e4m3", out=out)
