"""The bytes of torchao's MX and NVFP4 casts on the CPU: codes and scales."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from probes import assert_same_values
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3, DTYPE_FP6_E3M2
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import fpjit

ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6": DTYPE_FP6_E2M3,
    "mxfp6_e3m2": DTYPE_FP6_E3M2,
    "mxfp4": torch.float4_e2m1fn_x2,
}
RULES = {
    "floor": ScaleCalculationMode.FLOOR,
    "fit": ScaleCalculationMode.RCEIL,
    "ceil": ScaleCalculationMode.CEIL,
    "even": ScaleCalculationMode.EVEN,
}
on_f32_and_bf16 = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy()


def sample(block, binades, dtype):
    """Blocks over many binades: bell-shaped, heavy-tailed, full of ties, and of zeros."""
    generator = np.random.default_rng(1)
    bell = generator.standard_normal((2048, block))
    tailed = generator.standard_t(2, (1024, block)).clip(-100, 100)
    # The largest magnitude of these is each number of 8 bits in turn, so every rule's edge is met.
    peaks = np.tile(np.arange(128, 256), 8)[:, None]
    ties = np.trunc(generator.uniform(-1, 1, (1024, block)) * peaks)
    ties[np.arange(1024), generator.integers(block, size=1024)] = peaks[:, 0] * (-1) ** peaks[:, 0]
    blocks = np.concatenate([bell, tailed, ties / 128])
    blocks = np.ldexp(blocks, generator.integers(-binades, binades + 1, (len(blocks), 1)))
    blocks[5], blocks[6] = 0.0, -0.0
    return torch.from_numpy(blocks.reshape(-1, 8 * block)).to(dtype)


def our_mx(x, name, rule):
    q = fpjit.quantize(x, f"{name}:rule={rule}")
    # torchao gives each FP6 code a byte.
    return as_bytes(q.scale_codes), as_bytes(q.unpack() if "fp6" in name else q.codes)


def their_mx(x, name, rule):
    scales, codes = to_mx(x, ELEMENTS[name], 32, RULES[rule])
    return as_bytes(scales), as_bytes(codes)


def assert_same_bytes(ours, theirs):
    for our_plane, their_plane in zip(ours, theirs, strict=True):
        assert_array_equal(our_plane, their_plane, strict=True)


@on_f32_and_bf16
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ELEMENTS)
def test_mx_has_the_same_bytes(name, rule, dtype):
    x = sample(32, 100, dtype)
    assert_same_bytes(our_mx(x, name, rule), their_mx(x, name, rule))


@pytest.mark.parametrize("name", ELEMENTS)
def test_their_mx_bytes_decode_to_the_same_values(name):
    x = sample(32, 100, torch.float32)
    scales, codes = to_mx(x, ELEMENTS[name], 32)
    theirs = to_dtype(codes, scales, ELEMENTS[name], 32, torch.float32)
    assert_same_values(fpjit.simulate(x, name).numpy(), theirs.numpy())


def our_nvfp4(x, spec, **options):
    q = fpjit.quantize(x, spec, **options)
    return as_bytes(q.scale_codes), as_bytes(q.codes)


def their_nvfp4(x, tensor_scale):
    return tuple(map(as_bytes, nvfp4_quantize(x, 16, tensor_scale)))


@on_f32_and_bf16
@pytest.mark.parametrize(("binades", "size"), [(0, 1), (3, 0.02), (12, 1e-12), (12, 3e9)])
def test_nvfp4_has_the_same_bytes(binades, size, dtype):
    x = sample(16, binades, dtype) * size
    tensor_scale = per_tensor_amax_to_scale(x.abs().max())
    assert fpjit.quantize(x, "nvfp4_torchao").tensor_scale.item() == tensor_scale.item()
    assert_same_bytes(our_nvfp4(x, "nvfp4_torchao"), their_nvfp4(x, tensor_scale))


@on_f32_and_bf16
def test_nvfp4_with_a_calibrated_tensor_scale_or_none(dtype):
    x, calibrated = sample(16, 12, dtype), torch.tensor(0.37)
    ours = our_nvfp4(x, "nvfp4_torchao", tensor_scale=calibrated)
    assert_same_bytes(ours, their_nvfp4(x, calibrated))
    assert_same_bytes(our_nvfp4(x, "nvfp4_torchao:tensor_scale=no"), their_nvfp4(x, None))


def block_of(*numbers):
    return torch.tensor([[*numbers] + [0.0] * (32 - len(numbers))], dtype=torch.float32)


def first_two(planes):
    """The scale's code, and those of the first two elements."""
    return planes[0].item(), *planes[1][0, :2].tolist()


@pytest.mark.parametrize("rule", RULES)
def test_under_the_least_scale_they_divide_by_another(rule):
    x = block_of(2.0**-122)
    assert first_two(our_mx(x, "mxfp8", rule)) == (0, 0x60, 0)
    assert first_two(their_mx(x, "mxfp8", rule)) == (0, 0 if rule == "fit" else 0x58, 0)


def test_their_logarithm_misses_a_maximum_just_past_a_power_of_two():
    x = block_of(np.nextafter(np.float32(448 * 2**20), np.float32(np.inf)))
    assert our_mx(x, "mxfp8", "fit")[0].item() == 127 + 21
    assert their_mx(x, "mxfp8", "fit")[0].item() == 127 + 20


@pytest.mark.parametrize("rule", RULES)
def test_beside_a_nan_scale_our_codes_are_zero_and_theirs_are_not(rule):
    x = block_of(np.nan, 1)
    assert first_two(our_mx(x, "mxfp8", rule)) == (0xFF, 0, 0)
    assert first_two(their_mx(x, "mxfp8", rule))[:2] == (0xFF, 0x7F)


@pytest.mark.parametrize("rule", RULES)
def test_infinity_gets_a_nan_scale_here_and_a_finite_one_there(rule):
    x = block_of(np.inf, 1)
    assert first_two(our_mx(x, "mxfp8", rule)) == (0xFF, 0, 0)
    assert first_two(their_mx(x, "mxfp8", rule)) == (254 if rule == "fit" else 247, 0x7E, 0)


def test_a_tensor_of_zeros_stays_zero_here_and_gets_nan_scales_there():
    x = block_of()
    q = fpjit.quantize(x, "nvfp4_torchao")
    assert (q.tensor_scale.item(), fpjit.dequantize(q).tolist()) == (1, x.tolist())
    scales, _ = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))
    assert scales.float().isnan().all()


def test_a_nan_spoils_one_block_here_and_the_tensor_there():
    x = block_of(np.nan, *[1] * 31)
    assert fpjit.quantize(x, "nvfp4_torchao").scales.isnan().tolist() == [[True, False]]
    scales, _ = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))
    assert scales.float().isnan().tolist() == [[True, True]]
