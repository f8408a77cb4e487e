"""IEEE P3109's formats as gfloat has them, in every rounding mode that both sides have."""

import gfloat
import numpy as np
import pytest
from gfloat import Domain, RoundMode, Signedness
from gfloat.formats import format_info_p3109
from numpy.testing import assert_array_equal
from probes import around, assert_same_values

import fpjit

MODES = {
    "even": RoundMode.TiesToEven,
    "away": RoundMode.TiesToAway,
    "zero": RoundMode.TowardZero,
    "up": RoundMode.TowardPositive,
    "down": RoundMode.TowardNegative,
    "stochastic": RoundMode.Stochastic,
}
SIGNS = {"s": Signedness.Signed, "u": Signedness.Unsigned}
DOMAINS = {"e": Domain.Extended, "f": Domain.Finite}
WIDER = [(9, 3), (11, 10), (12, 6), (16, 11)]
SEED = 7

FORMATS = {
    f"binary{bits}p{precision}{sign}{domain}": format_info_p3109(
        bits, precision, SIGNS[sign], DOMAINS[domain]
    )
    for bits, precision in [(k, p) for k in range(3, 9) for p in range(1, k + 1)] + WIDER
    for sign in SIGNS
    for domain in DOMAINS
    if precision < bits or sign == "u"
}


def draws(count, rbits):
    """The generator of docs/numerics.md, so that gfloat rounds with the bits that we use."""
    key = (SEED + 0x9E3779B97F4A7C15) % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    high, low = map(np.uint32, divmod(key ^ key >> 31, 2**32))

    def mix(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    a = mix(np.arange(count, dtype=np.uint32) + low)
    return ((a + mix(a ^ high)) >> (32 - rbits)).astype(np.int64)


def their_values(info):
    return gfloat.decode_ndarray(info, np.arange(1 << info.k))


def assert_same_codes(name, mode, *, saturates=False, dtype=np.float32, rbits=16):
    info = FORMATS[name]
    x = around(their_values(info), dtype)
    if info.is_signed:
        x = np.append(x, -x)
    rounded = gfloat.round_ndarray(
        info, x.astype(np.float64), MODES[mode], saturates, draws(len(x), rbits), rbits
    )
    spec = f"{name}:round={mode},overflow={'saturate' if saturates else 'ieee'}"
    if mode == "stochastic":
        ours = fpjit.quantize(x, f"{spec},rbits={rbits}", seed=SEED)
    else:
        ours = fpjit.quantize(x, spec)
    assert_array_equal(ours.unpack(), gfloat.encode_ndarray(info, rounded), err_msg=spec)


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_has_the_same_value(name):
    assert_same_values(fpjit.Spec(name).values.astype(np.float64), their_values(FORMATS[name]))


@pytest.mark.parametrize("name", FORMATS)
def test_every_mode_gives_the_same_codes(name):
    for mode in MODES:
        assert_same_codes(name, mode)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name",
    ["binary8p4se", "binary8p3sf", "binary8p1se", "binary4p2sf", "binary6p3ue", "binary5p5uf"],
)
def test_saturation_and_f64_sources(name, dtype):
    for mode in MODES:
        assert_same_codes(name, mode, saturates=True, dtype=dtype)


@pytest.mark.parametrize("rbits", [1, 2, 7, 24])
def test_any_number_of_random_bits(rbits):
    assert_same_codes("binary8p4se", "stochastic", rbits=rbits)


def test_a_negative_overflows_an_unsigned_format_here_and_is_no_value_of_it_there():
    x = np.float64([-1])
    assert np.isnan(fpjit.simulate(x, "binary8p4ue")).all()
    assert gfloat.round_ndarray(FORMATS["binary8p4ue"], x).tolist() == [-1]
