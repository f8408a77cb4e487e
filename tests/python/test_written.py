"""Formats that users write, and expressions, through the package."""

import math
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fpjit

PICK4 = Path(__file__).parents[2] / "examples" / "pick4.fpir"
pick4 = fpjit.define(PICK4)
SAMPLE = [pick4, "hif4", "q4_k", "lut_b"]


def rounded(values, dtype):
    return values.astype(dtype).astype(np.float32)


def in_pairs(x):
    while x.shape[-1] > 1:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)])
        x = x[..., ::2] + x[..., 1::2]
    return x


def test_pick4_does_what_it_says(normal):
    x = normal(40, 160).reshape(-1, 16)
    top = np.abs(x).max(1, keepdims=True)
    sf, si = (rounded(top / np.float32(peak), ml_dtypes.bfloat16) for peak in (6, 7))
    floats = rounded(np.clip(x / sf, -6, 6), ml_dtypes.float4_e2m1fn) * sf
    integers = np.rint(x / si).clip(-8, 7) * si
    is_int = in_pairs((integers - x) ** 2) < in_pairs((floats - x) ** 2)

    q = fpjit.quantize(x.reshape(40, 160), pick4)
    assert_array_equal(q.planes["is_int"], is_int.reshape(40, 10))
    assert_array_equal(q.planes["scale"], np.where(is_int, si, sf).reshape(40, 10))
    assert_array_equal(fpjit.dequantize(q), np.where(is_int, integers, floats).reshape(40, 160))
    assert q.nbytes == 40 * (80 + 20 + 2) and pick4.bits_per_value == 4 + 17 / 16
    assert 0.2 < is_int.mean() < 0.8


def test_a_definition_is_a_spec():
    assert fpjit.define(PICK4.read_text()) is pick4 is fpjit.Spec(str(pick4))
    assert (pick4.name, pick4.bits, pick4.is_written) == ("pick4", 4, True)
    assert pick4.planes == {
        "codes": fpjit.Spec("uint4"),
        "scale": fpjit.Spec("bf16"),
        "is_int": fpjit.Spec("uint1"),
    }
    assert str(fpjit.Spec("IF4")) == "if4" and not fpjit.Spec("nvfp4").is_written
    assert pickle.loads(pickle.dumps(pick4)) is pick4


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("    ", "\u00a0 "),
        lambda text: text.replace("\n", "  # café\n").rstrip(),
    ],
)
def test_a_file_as_editors_save_it_is_the_same_format(change, tmp_path):
    (tmp_path / "f.fpir").write_bytes(change(PICK4.read_text()).encode())
    assert fpjit.define(tmp_path / "f.fpir") is pick4


@pytest.mark.parametrize(
    ("old", "new", "place", "cause"),
    [
        ("%ei, 16)", "%ei, 24)", "line 19, column 44", "the blocks do not nest"),
        ("%scale = select", "%other = select", "line 4, column 11", "never assigns the plane"),
        ("bits(%codes, int4)", "bits(%codes, int8)", "line 8, column 36", "the widths differ"),
        ("bits(%codes, int4)", "lookup((1, 2, 3), %codes)", "line 8, column 36", "could leave"),
        ("%x / %sf", "%x / %sg", "line 15, column 24", "%sg is not defined"),
        ("block_amax", "block_amx", "line 12, column 16", "no function 'block_amx'"),
        ("return %element", "return block_max(%element, 16)", "line 9", "no reductions"),
        ("plane codes:  uint4", "plane codes: mxfp4", "line 3, column 18", "no block"),
        ("\nend", "", "line 22", "no 'end'"),
        ("format pick4", "format e4m3", "line 2, column 8", "needs another name"),
        ("%top = ", "repeat 99999\n%top = ", "line 12, column 16", "up to 64"),
    ],
)
def test_a_wrong_definition_says_where_and_why(old, new, place, cause):
    with pytest.raises(ValueError, match=f"{place}.*{cause}"):
        fpjit.define(PICK4.read_text().replace(old, new))


def test_a_format_without_an_encoder_can_only_be_read():
    signs = fpjit.define("format signs; plane sign: uint1; decode; return 1 - 2 * %sign; end")
    q = fpjit.QTensor.from_planes(signs, (1, 3), {"sign": [[0, 1, 1]]})
    assert fpjit.dequantize(q).tolist() == [[1, -1, -1]] and q.codes["sign"].tolist() == [[6]]
    with pytest.raises(ValueError, match="no encode"):
        fpjit.quantize([1.0], signs)


@pytest.mark.parametrize("spec", SAMPLE)
def test_products_pieces_and_copies(spec, normal):
    w, x = normal(32, 600), normal(3, 600)
    q = fpjit.quantize(w, spec)
    values = fpjit.dequantize(q)
    assert_array_equal(fpjit.simulate(w, spec), values)
    assert_array_equal(fpjit.dequantize(q.T), values.T)
    assert_allclose(x @ q.T, x @ values.T, atol=1e-4)
    assert_array_equal(x @ fpjit.prepack(q.T), x @ q.T)
    assert_array_equal(fpjit.dequantize(q[8:24, 256:]), values[8:24, 256:])
    assert_array_equal(fpjit.dequantize(fpjit.concatenate([q[16:], q[:8]]))[16:], values[:8])
    with pytest.raises(ValueError, match="keep to the blocks"):
        q[:, 3:]
    for each, expected in ((q, values), (q.T, values.T)):
        for copy in (
            pickle.loads(pickle.dumps(each)),
            fpjit.QTensor(each.spec, each.shape, each.codes),
            fpjit.QTensor.from_planes(each.spec, each.shape, each.planes),
        ):
            assert_array_equal(fpjit.dequantize(copy), expected)


def test_batches_rotations_and_results(normal):
    w, x = normal(3, 8, 64), normal(3, 5, 64)
    q = fpjit.quantize(w, pick4)
    assert_allclose(x @ q.mT, x @ fpjit.dequantize(q).swapaxes(1, 2), atol=1e-5)
    y = fpjit.matmul(x[0], w[0].T, quantize_a=pick4, to=pick4)
    expected = fpjit.matmul(fpjit.quantize(x[0], pick4), w[0].T)
    assert_array_equal(fpjit.dequantize(y), fpjit.simulate(expected, pick4))
    rotated = fpjit.simulate(w, f"{pick4}:rotate=16")
    assert 0 < np.abs(rotated - w).max() < 0.5 and (rotated != fpjit.dequantize(q)).any()


def test_what_a_written_format_lacks_is_refused(normal):
    q = fpjit.quantize(normal(2, 16), pick4)
    with pytest.raises(ValueError, match="planes of its own"):
        fpjit.quantize(normal(2, 16), pick4, scales=1.0)
    with pytest.raises(TypeError, match="q.planes"):
        q.unpack()
    with pytest.raises(ValueError, match="needs a dict of codes, scale, is_int"):
        fpjit.QTensor(pick4, q.shape, {"codes": q.codes["codes"]})
    with pytest.raises(TypeError, match="the result is pick4"):
        fpjit.matmul(normal(2, 2), q, to=pick4, out=np.empty((2, 16), np.float32))


def test_a_file_opens_where_its_format_was_never_seen(normal, tmp_path):
    tensors = {
        "a": fpjit.quantize(normal(2, 5, 37), pick4),
        "t": fpjit.quantize(normal(9, 70), "lut_b").T,
    }
    fpjit.save(tmp_path / "q.safetensors", tensors)
    words = ["dequantize", tmp_path / "q.safetensors", tmp_path / "plain.safetensors"]
    subprocess.run([sys.executable, "-m", "fpjit", *words], check=True, cwd=tmp_path)
    loaded, plain = (fpjit.load(tmp_path / f"{name}.safetensors") for name in ("q", "plain"))
    for name, q in tensors.items():
        assert loaded[name].spec is q.spec
        assert_array_equal(fpjit.dequantize(loaded[name]), fpjit.dequantize(q))
        assert_array_equal(plain[name], fpjit.dequantize(q))

    damaged = (tmp_path / "q.safetensors").read_bytes().replace(b"%codes, int4", b"%codes, int8")
    (tmp_path / "q.safetensors").write_bytes(damaged)
    with pytest.raises(ValueError, match="tensor 'a'.*column.*the widths differ"):
        fpjit.load(tmp_path / "q.safetensors")


def test_sweeps_and_tuning_take_one(normal):
    w = normal(64, 256)
    result = fpjit.sweep({"fc.weight": w}, specs=[pick4, "e2m1:block=16,scale=bf16"])
    assert "pick4" in str(result) and "plane" not in str(result)
    try:
        fpjit.tune(normal(1, 256), fpjit.quantize(w, pick4).T, budget=1, quiet=True)
        assert " b=pick4@" in fpjit.export_tuning()
    finally:
        fpjit.clear_tuning()


def test_softmax_and_a_norm_are_bit_defined(normal):
    x, g = normal(7, 1500), normal(1, 1500)
    kernel = fpjit.compile("""
        %x = input f32
        %g = input f32
        %e = exp(%x - block_max(%x, row))
        %y = %e / block_sum(%e, row)
        %n = %x * %g / sqrt(block_sum(%x * %x, row) / 1500 + 0.00001)
        output %e
        output %y
        output %n
    """)
    out = kernel(x=x, g=g)
    assert_array_equal(out["y"], out["e"] / in_pairs(out["e"]))
    assert_array_equal(out["n"], x * g / np.sqrt(in_pairs(x * x) / 1500 + np.float32(0.00001)))


@pytest.mark.parametrize(
    ("name", "exact"),
    [("exp", np.exp), ("log2", np.log2), ("tanh", np.tanh), ("erf", np.vectorize(math.erf))],
)
def test_functions_are_within_two_ulp(name, exact):
    x = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
    found = fpjit.compile(f"%x = input f32\n%y = {name}(%x)\noutput %y")(x=x)[0]
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(np.float64))
        nearest = wanted.astype(np.float32)
        is_finite = np.isfinite(nearest)
        assert_array_equal(found[~is_finite], nearest[~is_finite])
        assert (np.abs(found - wanted) / np.spacing(np.abs(nearest)))[is_finite].max() < 2
