"""Every real type of ml_dtypes, code for code."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from probes import assert_same_values, every_f32_boundary

import fpjit

TYPES = [name for name in ml_dtypes.__all__ if name.startswith(("float", "bfloat", "int", "uint"))]
FLOATS = [name for name in TYPES if "float" in name]
ONE_BIT = ["int1"]
INTEGERS = [name for name in TYPES if name not in FLOATS + ONE_BIT]
E8M0, E5M3 = "float8_e8m0fnu", "float8_e5m3fnu"
WITHOUT_NAN = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]

# NumPy warns of the signalling NaNs and the overflows that are cast here on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


def their_codes(x, name):
    cast = x.astype(getattr(ml_dtypes, name))
    return cast.view(f"u{cast.itemsize}")


def their_values(codes, name):
    return codes.view(getattr(ml_dtypes, name)).astype(np.float32)


def our_codes(x, spec):
    return fpjit.quantize(x, spec).unpack().reshape(x.shape)


def source(kind):
    if kind in ("float16", "bfloat16"):
        return np.arange(1 << 16, dtype=np.uint16).view(kind)
    x = every_f32_boundary().astype(kind)
    if kind == "float32":
        return x
    # These would land on a tie if they passed through f32.
    return np.concatenate([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf)])


def is_known_to_differ(x, name):
    """The inputs of the tests at the end of this file, which pin each difference."""
    if name == E8M0:
        return (np.frexp(x)[0] == 0.75) | (x == 0)
    if name == E5M3:
        return (x < 0) & (x >= -(2.0**-18))
    return np.isnan(x) & (name in WITHOUT_NAN)


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_every_code_has_the_same_value(name):
    bits = fpjit.Spec(name).bits
    codes = np.arange(1 << bits, dtype=f"u{(bits + 7) // 8}")
    ours = fpjit.simulate(
        codes.view(getattr(ml_dtypes, name)), "f32", out=np.empty(1 << bits, "f4")
    )
    assert_same_values(ours, their_values(codes, name))


@pytest.mark.parametrize("kind", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", FLOATS)
def test_casts_give_the_same_codes(name, kind):
    x = source(kind)
    x = x[~is_known_to_differ(x.astype(np.float64), name)]
    ours, theirs = our_codes(x, f"{name}:overflow=ieee"), their_codes(x, name)
    is_nan = np.isnan(their_values(theirs, name))
    assert_array_equal(np.isnan(their_values(ours, name)), is_nan)
    assert_array_equal(ours[~is_nan], theirs[~is_nan], strict=True)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_truncate_alike_within_their_range(name):
    x, limits = every_f32_boundary(), ml_dtypes.iinfo(name)
    x = x[(x >= limits.min) & (x <= limits.max)]
    assert_array_equal(our_codes(x, f"{name}:round=zero"), their_codes(x, name), strict=True)


def both(numbers, name, keys=":overflow=ieee", dtype=np.float32):
    x = np.array(numbers, dtype)
    return our_codes(x, name + keys).tolist(), their_codes(x, name).tolist()


def test_our_default_for_a_type_with_no_infinity_saturates():
    assert both([500], "float8_e4m3fn", keys="") == ([0x7E], [0x7F])


def test_e8m0_ties_go_to_the_even_code_here_and_up_there():
    ties = 1.5 * 2.0 ** np.arange(-126, 127)
    below = np.arange(1, 254)
    assert both(ties, E8M0) == ((below + below % 2).tolist(), (below + 1).tolist())
    assert both(ties, E8M0, ":round=away")[0] == (below + 1).tolist()


def test_e8m0_takes_zero_to_its_least_value_here_and_to_nan_there():
    assert both([0.0, -0.0], E8M0) == ([0, 0], [0xFF, 0xFF])


def test_a_tiny_negative_is_zero_here_and_nan_there_in_an_unsigned_float():
    assert both([-(2.0**-18), -1e-30], E5M3) == ([0, 0], [0xFF, 0xFF])


@pytest.mark.parametrize("name", WITHOUT_NAN)
def test_nan_is_the_largest_value_here_and_zero_there_if_the_type_has_none(name):
    ours, theirs = (their_values(np.uint8(codes), name) for codes in both([np.nan, -np.nan], name))
    assert ours.tolist() == [fpjit.Spec(name).max] * 2
    assert theirs.tolist() == [0, 0]


def test_integers_round_and_saturate_here_and_do_neither_there():
    assert both([2.7, 9], "int4", keys="") == ([3, 7], [2, 0])


@pytest.mark.parametrize("name", ONE_BIT)
def test_integers_of_one_bit_are_refused(name):
    with pytest.raises(ValueError, match="2 to 16"):
        fpjit.Spec(name)
