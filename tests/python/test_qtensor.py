import pickle

import numpy as np
import pytest
from helpers import assert_same, assert_same_tensor

import fpjit
from fpjit import QTensor


def test_parts():
    q = fpjit.quantize([[[1, 2, 3, 4, 6, 8, 12, -12]]], "mxfp4")
    assert (q.shape, q.ndim, q.nbytes, q.device) == ((1, 1, 8), 3, 5, "cpu")
    assert_same(q.codes, np.uint8([[0x21, 0x43, 0x65, 0xF7]]))
    assert_same(q.unpack(), np.uint8([[[1, 2, 3, 4, 5, 6, 7, 15]]]))
    assert_same(q.scale_codes, np.uint8([[128]]))
    assert_same(q.scales, np.float32([[2]]))
    assert q.zeros is q.tensor_scale is fpjit.quantize([1], "e4m3").scales is None
    assert repr(q) == f"QTensor({str(q.spec)!r}, shape=(1, 1, 8), device='cpu')"


def test_wraps_memory_without_a_copy():
    codes, scales = np.uint8([[0x21, 0xFF], [0x43, 0xFF]])[:, :1], np.float32([[2], [4]])
    q = QTensor("e2m1:block=row", (2, 2), codes, scales=scales)
    assert q.codes is codes and fpjit.dequantize(q).tolist() == [[1, 2], [6, 8]]
    codes[0], scales[1] = 0x77, 1
    assert fpjit.dequantize(q).tolist() == [[12, 12], [1.5, 2]]


def test_is_made_from_lists_and_scattered_bytes():
    q = QTensor("mxfp4", 3, [0x21, 0x03], scale_codes=128)
    assert fpjit.dequantize(q).tolist() == [1, 2, 3]
    scattered = QTensor("e2m1", 3, np.uint8([0x21, 0, 0x03])[::2], scales=2)
    assert fpjit.dequantize(scattered).tolist() == [1, 2, 3]


def test_the_transpose_shares_memory_and_turns_its_blocks(normal):
    x = normal(6, 40)
    q = fpjit.quantize(x, "uint4:block=2x16,rule=minmax")
    assert (q.T.shape, q.T.spec.block, q.T.T.spec) == ((40, 6), (16, 2), q.spec)
    assert_same_tensor(q.T, fpjit.quantize(x.T, q.T.spec))
    turned = q.T
    q.codes[:] = 0
    assert not turned.unpack().any()
    with pytest.raises(ValueError, match="needs a matrix"):
        _ = fpjit.quantize(normal(2, 2, 2), "e4m3").T


@pytest.mark.parametrize("spec", ["ue1m0:nan=none", "e2m2", "e5m6", "tf32", "e7m23", "f32", "f64"])
def test_codes_of_any_width_unpack_and_pack(spec):
    bits = fpjit.Spec(spec).bits
    rows = [[0, 1, 2**bits - 1 - (bits == 64) * 2**52], [2 ** (bits - 1), 1, 0]]
    streams = [sum(code << i * bits for i, code in enumerate(row)) for row in rows]
    packed = [list(stream.to_bytes(-(-3 * bits // 8), "little")) for stream in streams]
    unpacked = QTensor(spec, (2, 3), packed).unpack()
    assert unpacked.tolist() == rows
    assert QTensor.from_array(unpacked, spec).codes.tolist() == packed


@pytest.mark.parametrize("scale", ["ue4m3", "e5m6", "tf32"])
def test_narrow_scales_fill_whole_bytes(scale):
    x, spec = [[6, 12, 3], [24, 48, 96]], f"e2m1:block=1,scale={scale}"
    q = fpjit.quantize(x, spec)
    assert q.scales.tolist() == q.T.scales.T.tolist() == [[1, 2, 0.5], [4, 8, 16]]
    for grid in ({"scales": q.scales}, {"scale_codes": q.scale_codes}):
        assert fpjit.dequantize(QTensor(spec, q.shape, q.codes, **grid)).tolist() == x
    assert_same_tensor(fpjit.quantize(x, spec, scales=q.scales), q)


@pytest.mark.parametrize("spec", ["e3m1", "nvfp4", "nf4", "e4m3:block=8,rotate=8"])
def test_pickles(normal, spec):
    q = fpjit.quantize(normal(3, 24), spec)
    for tensor in (q, q.T):
        copy = pickle.loads(pickle.dumps(tensor))
        assert_same_tensor(copy, tensor)
        assert_same(fpjit.dequantize(copy), fpjit.dequantize(tensor))


@pytest.mark.parametrize(
    ("spec", "shape", "codes", "options", "error", "cause"),
    [
        ("e2m1", (2, 3), [[0], [0]], {}, ValueError, r"\(2, 2\)"),
        ("e2m1", 2, np.zeros(1, np.int8), {}, TypeError, "uint8"),
        ("e2m1", 2, [256], {}, ValueError, "fit uint8"),
        ("e2m1", -2, [0], {}, ValueError, "extent"),
        ("e2m1", 2.0, [0], {}, TypeError, "extent"),
        ("mxfp4", 2, [0], {}, ValueError, "needs its scales"),
        ("nvfp4", 2, [0], {"scales": 1}, ValueError, "needs its tensor_scale"),
        ("mxfp4", 2, [0], {"scales": 1, "scale_codes": 127}, ValueError, "not both"),
        ("mxfp4", 2, [0], {"scale_codes": np.ones(1, "u2")}, TypeError, "uint8"),
    ],
)
def test_refuses(spec, shape, codes, options, error, cause):
    with pytest.raises(error, match=cause):
        QTensor(spec, shape, codes, **options)


def test_an_array_must_hold_the_specs_format():
    with pytest.raises(TypeError, match="not float16"):
        QTensor.from_array(np.ones(2, np.float16), "bf16")


def test_bits_that_do_not_fit_are_not_dropped():
    packed = fpjit.quantize([1, 2, 3, 4], "mxfp4").codes
    for array, spec, grids in [
        (np.uint8([1, 2, 16]), "uint4", {}),
        (np.array([4096], ">u2"), "e5m6", {}),
        (packed, "mxfp4", {"scales": 1}),
    ]:
        with pytest.raises(ValueError, match=r"QTensor\(spec, shape, codes\)"):
            QTensor.from_array(array, spec, **grids)
    with pytest.raises(ValueError, match="scale_codes must fit the 7 bits"):
        QTensor("e2m1:block=2,scale=ue4m3", 2, [0], scale_codes=128)
    assert fpjit.dequantize(QTensor.from_array(np.uint8([1, 15]), "uint4")).tolist() == [1, 15]
    assert QTensor.from_array(np.uint8([]), "uint4").shape == (0,)


def test_a_write_arrives_or_raises():
    q = fpjit.quantize([[1, 2], [3, 6]], "int4:block=row", scales=[1, 1], zeros=0, tensor_scale=1)
    filled = QTensor("int4:block=row", q.shape, q.codes, scales=np.float32(1), zeros=0)
    unpacked, state = QTensor.from_array(q.unpack(), "int4"), fpjit.ScalingState("e4m3")
    copies = [q.scales, q.T.codes, filled.scale_codes, unpacked.codes, state.amax, q.spec.values]
    for copy in [*copies, fpjit.quantize([1], "f16").to_numpy()]:
        with pytest.raises(ValueError, match="read-only"):
            copy[...] = 0
    q.codes[0] = 0x54
    q.T.zeros[0, 1] = 1
    q.T.scale_codes[0, 0] = np.float32(2).view(np.uint32)
    q.tensor_scale[...] *= 10
    q.unpack()[...] = 0
    assert fpjit.dequantize(q).tolist() == [[80, 100], [20, 50]]
