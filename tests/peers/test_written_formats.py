"""Each shipped format on real weights, against its witness or a statement of its definition."""

import ast
import importlib.util
import math
import sys
import types
from pathlib import Path

import bitsandbytes.functional as bnb
import en_dtypes
import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
import universal_dtypes
from compressed_tensors.quantization.quant_scheme import LUTB
from compressed_tensors.quantization.utils import (
    dequantize_lut_b,
    quantize_lut_b,
    unpack_lut_b_indices,
)
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

import fpjit

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


@pytest.fixture(scope="module")
def weights():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with safe_open(path, "pt") as file:
        return file.get_tensor("model.layers.7.mlp.down_proj.weight")[:256].float().numpy()


def rms(values, weights):
    return np.sqrt(np.mean((values.astype(np.float64) - weights) ** 2))


def folder_of(package):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])


def rounded(values, dtype):
    return values.astype(dtype).astype(np.float32)


def test_if4_is_fouroversixs(weights):
    # Its top level imports models, which are of no use here.
    package = types.ModuleType("fouroversix")
    package.__path__ = [str(folder_of("fouroversix"))]
    sys.modules["fouroversix"] = package
    from fouroversix.quantize import QuantizationConfig, dequantize, quantize_to_fp4
    from fouroversix.utils import QuantizeBackend

    config = QuantizationConfig(dtype="if4", scale_rule="mse", backend="pytorch")
    theirs = quantize_to_fp4(torch.from_numpy(weights), config)
    values = dequantize(
        theirs, torch.float32, backend=QuantizeBackend.pytorch, intermediate_dtype=torch.float32
    )
    ours = fpjit.quantize(weights, "if4")
    scales = theirs.scale_factors.view(torch.uint8).numpy().reshape(256, -1)
    assert_array_equal(ours.codes["scale"] & 0x7F, scales & 0x7F)
    # They sum the errors in another order, which may settle a near tie the other way.
    agrees = ours.codes["scale"] == scales
    assert agrees.mean() > 0.9999
    pairs = agrees.repeat(8, 1)
    assert_array_equal(ours.codes["codes"][pairs], theirs.values.numpy()[pairs])
    same = agrees.repeat(16, 1)
    assert_allclose(fpjit.dequantize(ours)[same], values.numpy()[same], rtol=3e-7)


def test_if4_has_its_published_error():
    x = np.random.default_rng(1).standard_normal((512, 2048), np.float32)
    assert rms(fpjit.simulate(x, "if4"), x) ** 2 == pytest.approx(6.2e-3, abs=1e-4)


def test_razer_is_as_defined(weights):
    unit = np.abs(weights).max() / np.float32(168)
    u = (weights / unit).reshape(-1, 16)
    steps = [(8 + m) * 2.0 ** (e - 6) if e else m / 32 for e in range(8) for m in range(8)]
    scales = np.array(steps, np.float32)
    best, least = np.zeros_like(u), np.full((len(u), 1), np.inf)
    for special in (5, -5, 8, -8):
        wanted = np.clip(np.abs(u).max(1, keepdims=True) / max(abs(special), 6), 2**-5, 28)
        gaps = np.abs(wanted - scales) + 1e-9 * (np.arange(64) % 2)
        s = scales[gaps.argmin(1)][:, None]
        grid = np.unique(np.concatenate([-E2M1, E2M1, [special]])).astype(np.float32)
        q = grid[np.abs((u / s)[..., None] - grid).argmin(-1)]
        error = ((q * s - u).astype(np.float64) ** 2).sum(1, keepdims=True)
        best, least = np.where(error < least, q * (s * unit), best), np.minimum(error, least)
    # Two special values may err equally, but for the rounding of a sum in f32.
    ours, x = fpjit.simulate(weights, "razer").reshape(-1, 16), weights.reshape(-1, 16)
    assert (ours == best).all(1).mean() > 0.999
    errors = [np.square(values - x, dtype=np.float64).sum(1) for values in (ours, best)]
    assert_allclose(*errors, rtol=1e-5)


def test_hif4_is_as_defined(weights):
    x = weights.astype(np.float64).reshape(-1, 8, 2, 4)
    top4 = np.abs(x).max(3, keepdims=True)
    top8 = top4.max(2, keepdims=True)
    t = rounded(top8.max(1, keepdims=True) * 0.142578125, ml_dtypes.bfloat16).astype(np.float64)
    quarter = 2 ** np.floor(np.log2(t)) / 4
    scale = np.rint(t / quarter) * quarter
    inverse = rounded(1 / scale, ml_dtypes.bfloat16)
    first = top8 * inverse >= 4
    gain = 2.0**first * 2.0 ** (top4 * inverse / 2.0**first >= 2)
    steps = np.minimum(np.floor(np.abs(x) * inverse * 4 / gain + 0.5), 7)
    expected = np.sign(x) * steps / 4 * gain * scale
    assert_array_equal(fpjit.simulate(weights, "hif4"), expected.reshape(weights.shape))


def quark_functions():
    """Importing these would build a C++ extension that they do not use."""
    names = {"torch": torch, "Tensor": torch.Tensor, "math": math, "RECOMPILATION_LIMIT": 0}
    root = folder_of("quark") / "torch"
    for path in ("quantization/utils.py", "kernel/hw_emulation/hw_emulation_interface.py"):
        for part in ast.parse((root / path).read_text()).body:
            if isinstance(part, ast.FunctionDef):
                part.decorator_list = []
                exec("from __future__ import annotations\n" + ast.unparse(part), names)
    return names


@pytest.mark.parametrize(("name", "bits"), [("mx4", 3), ("mx6", 5), ("mx9", 8)])
def test_microexponents_are_quarks(weights, name, bits):
    simulate = quark_functions()["fake_quantize_mx6_mx9"]
    theirs = simulate(
        torch.from_numpy(weights), axis=-1, block_size=16, quant_bit=bits, sub_block_size=2
    )
    assert_array_equal(fpjit.simulate(weights, name), theirs.numpy())
    assert fpjit.Spec(name).bits_per_value == int(name[2])


def test_amxfp4_is_as_defined(weights):
    x = weights.reshape(-1, 32)
    ends = x.max(1, keepdims=True), -x.min(1, keepdims=True)
    positive, negative = (rounded(end / np.float32(6), ml_dtypes.float8_e5m2) for end in ends)
    scale = np.where(x > 0, positive, negative)
    expected = rounded(np.clip(x / scale, -6, 6), ml_dtypes.float4_e2m1fn) * scale
    assert_array_equal(fpjit.simulate(weights, "amxfp4"), expected.reshape(weights.shape))


def lloyd_error(groups, count):
    """Of k-means in each row, from evenly spaced quantiles, run until it settles."""
    table = np.quantile(groups, (np.arange(count) + 0.5) / count, axis=1).T
    for _ in range(60):
        is_near = np.abs(groups[..., None] - table[:, None]).argmin(-1)[..., None] == range(count)
        sizes = is_near.sum(1)
        table = np.where(sizes, (is_near * groups[..., None]).sum(1) / np.maximum(sizes, 1), table)
    return np.abs(groups[..., None] - table[:, None]).min(-1)


def test_lut_b_is_compressed_tensors_and_fits_well(weights):
    ours, arguments = fpjit.quantize(weights, "lut_b"), LUTB["weights"]
    tables = torch.from_numpy(ours.codes["table"].copy()).view(torch.float8_e4m3fn)
    tables = tables.reshape(32, -1, 8)
    scales = torch.full(tables.shape[:2], ours.codes["scale"].item(), dtype=torch.uint8)
    packed = quantize_lut_b(torch.from_numpy(weights), arguments, tables, scales)
    values = dequantize_lut_b(packed, tables, arguments, scales, dtype=torch.float32)
    by_tiles = (
        ours.planes["codes"].reshape(32, 8, -1, 64).transpose(0, 2, 1, 3).reshape(32, -1, 512)
    )
    assert_array_equal(by_tiles, unpack_lut_b_indices(packed, arguments).numpy())
    assert_array_equal(fpjit.dequantize(ours), values.numpy())
    assert ours.spec.bits_per_value == 3.125

    tiles = weights[:32].reshape(4, 8, -1, 64).transpose(0, 2, 1, 3).reshape(-1, 512)
    assert rms(values.numpy()[:32], weights[:32]) < 1.04 * rms(lloyd_error(tiles, 8), 0)


def test_any4_is_as_defined_and_fits_well(weights):
    ours = fpjit.quantize(weights[:32], "any4")
    planes = ours.planes
    scale, offset = (planes[name].repeat(128, 1) for name in ("scale", "offset"))
    entries = np.take_along_axis(planes["table"], planes["codes"].astype(int), 1)
    assert_array_equal(fpjit.dequantize(ours), entries * scale + offset)
    settled = lloyd_error((weights[:32] - offset) / scale, 16) * scale
    assert rms(fpjit.dequantize(ours), weights[:32]) < 1.02 * rms(settled, 0)


def test_nf4_double_is_bitsandbytes(weights):
    # Their second level runs over the whole tensor, as ours does over one row.
    row = weights.reshape(1, -1)
    packed, state = bnb.quantize_4bit(
        torch.from_numpy(row), blocksize=64, quant_type="nf4", compress_statistics=True
    )
    ours = fpjit.quantize(row, "nf4_double")
    assert_array_equal(ours.spec.planes["scale"].values, state.state2.code.numpy())
    pairs = packed.numpy().reshape(1, -1)
    assert_array_equal(ours.codes["codes"], pairs >> 4 | pairs << 4)
    assert_allclose(ours.planes["mean"].item(), state.offset.item(), rtol=1e-6)
    assert_allclose(ours.planes["unit"][0], state.state2.absmax.numpy(), rtol=1e-5)
    # Their search snaps to a grid first, so it misses the nearest entry now and then.
    gaps = ours.codes["scale"][0].astype(int) - state.absmax.numpy()
    assert (gaps == 0).mean() > 0.99

    theirs = {
        "codes": ours.codes["codes"],
        "scale": state.absmax.numpy()[None],
        "unit": state.state2.absmax.numpy()[None].view(np.uint8),
        "mean": state.offset.numpy().reshape(1, 1).view(np.uint8),
    }
    decoded = fpjit.dequantize(fpjit.QTensor("nf4_double", row.shape, theirs))
    assert_array_equal(decoded, bnb.dequantize_4bit(packed, state).numpy())


def kind_of(name):
    return gguf.GGMLQuantizationType[name.upper()]


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq2_0"])
def test_ggmls_simple_types_are_ggufs_bit_for_bit(weights, name):
    weights = weights.copy()
    weights[0] = 0
    blocks = gguf.quants.quantize(weights, kind_of(name))
    ours, theirs = fpjit.quantize(weights, name), gguf.quants.dequantize(blocks, kind_of(name))
    assert_array_equal(fpjit.dequantize(ours).view(np.uint32), theirs.view(np.uint32))
    assert ours.nbytes == blocks.nbytes


def fields(data, width, step):
    """ggml puts neighbours in neighbouring bytes, and the next `step` in the bits above."""
    rows = data.reshape(len(data), -1, 1, step)
    return (rows >> np.arange(0, 8, width)[:, None] & (1 << width) - 1).reshape(len(data), -1)


def half(data):
    return data.copy().view(np.float16)


def six_bit_pairs(data):
    low, high, rest = data[:, :4], data[:, 4:8], data[:, 8:]
    return {
        "s": np.hstack([low & 63, rest & 15 | low >> 6 << 4]),
        "m": np.hstack([high & 63, rest >> 4 | high >> 6 << 4]),
    }


LEVELS = fpjit.Spec("iq4_nl").planes["codes"].values
# From the bytes of ggml's blocks to the values of our planes.
UNPACKERS = {
    "q2_k": lambda b: {
        "s": b[:, :16] & 15,
        "m": b[:, :16] >> 4,
        "codes": fields(b[:, 16:80], 2, 32),
        "d": half(b[:, 80:82]),
        "dmin": half(b[:, 82:]),
    },
    "q3_k": lambda b: {
        "codes": fields(b[:, 32:96], 2, 32) + 4 * fields(b[:, :32], 1, 32) - 4,
        "s": (fields(b[:, 96:104], 4, 8) | fields(b[:, 104:108], 2, 4) << 4) - 32,
        "d": half(b[:, 108:]),
    },
    "q4_k": lambda b: {
        "d": half(b[:, :2]),
        "dmin": half(b[:, 2:4]),
        **six_bit_pairs(b[:, 4:16]),
        "codes": fields(b[:, 16:], 4, 32),
    },
    "q5_k": lambda b: {
        "d": half(b[:, :2]),
        "dmin": half(b[:, 2:4]),
        **six_bit_pairs(b[:, 4:16]),
        "codes": fields(b[:, 48:], 4, 32) | fields(b[:, 16:48], 1, 32) << 4,
    },
    "q6_k": lambda b: {
        "codes": (fields(b[:, :128], 4, 64) | fields(b[:, 128:192], 2, 32) << 4) - 32,
        "s": b[:, 192:208].view(np.int8),
        "d": half(b[:, 208:]),
    },
    "iq4_nl": lambda b: {"d": half(b[:, :2]), "codes": LEVELS[fields(b[:, 2:], 4, 16)]},
    "iq4_xs": lambda b: {
        "d": half(b[:, :2]),
        "s": (fields(b[:, 4:8], 4, 1) | fields(b[:, 2:4], 2, 1) << 4) - 32,
        "codes": LEVELS[fields(b[:, 8:], 4, 16)],
    },
}


@pytest.mark.parametrize("name", UNPACKERS)
def test_ggmls_two_level_types_decode_as_in_gguf(name):
    length, size = gguf.GGML_QUANT_SIZES[kind_of(name)]
    blocks = np.random.default_rng(2).integers(0, 256, (500, size), np.uint8)
    planes = {key: values.astype(np.float32) for key, values in UNPACKERS[name](blocks).items()}
    ours = fpjit.QTensor.from_planes(name, (500, length), planes)
    with np.errstate(invalid="ignore"):
        assert_array_equal(fpjit.dequantize(ours), gguf.quants.dequantize(blocks, kind_of(name)))
    assert ours.spec.bits_per_value == 8 * size / length


# Of ggml's own encoders on the same weights, as `./dev bench formats` prints them.
GGML_ERRORS = {
    "q2_k": 0.0562199,
    "q3_k": 0.0287338,
    "q4_k": 0.0135936,
    "q5_k": 0.0068777,
    "q6_k": 0.00338676,
    "iq4_nl": 0.0144708,
    "iq4_xs": 0.0145878,
}


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_ggmls_two_level_types_err_no_more_than_ggml(weights, name):
    assert rms(fpjit.simulate(weights, name), weights) <= GGML_ERRORS[name]


def test_mxfp4_with_ties_toward_zero_is_ggmls(weights):
    kind = gguf.GGMLQuantizationType.MXFP4
    theirs = gguf.quants.dequantize(gguf.quants.quantize(weights, kind), kind)
    assert_array_equal(fpjit.simulate(weights, "mxfp4:round=half-zero"), theirs)
    assert (fpjit.simulate(weights, "mxfp4") != theirs).any()


def probes(spec):
    """All values, the midpoints of both kinds, and their neighbours."""
    values = np.sort(spec.values[np.isfinite(spec.values)]).astype(np.float64)
    means = np.copysign(np.sqrt(np.abs(values[1:] * values[:-1])), values[1:])
    x = np.concatenate([values, (values[1:] + values[:-1]) / 2, means]).astype(np.float32)
    ends = np.float32([np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-44, -1e-44, 40959, 40960])
    return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf), ends])


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        ("hif8", en_dtypes.hifloat8),
        ("posit8", universal_dtypes.posit8),
        ("posit8:es=0", universal_dtypes.posit8e0),
        ("posit8:es=1", universal_dtypes.posit8e1),
        ("posit16", universal_dtypes.posit16),
        ("posit16:es=1", universal_dtypes.posit16e1),
    ],
)
def test_tapered_elements_have_their_witnesses_codes(spec, dtype):
    spec = fpjit.Spec(spec)
    codes, x = np.arange(1 << spec.bits, dtype=f"uint{spec.bits}"), probes(spec)
    assert_array_equal(spec.values, codes.view(dtype).astype(np.float32))
    assert_array_equal(fpjit.quantize(x, spec).unpack(), x.astype(dtype).view(codes.dtype))
