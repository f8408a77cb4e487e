"""Results at the ends of the ranges, as a user of the package meets them."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, run_python

import fpjit

CLAMPING = ["mxfp4:rule=fit", "mxfp8:rule=ceil", "mxfp8_e5m2:rule=fit", "nvfp4", "nf4"]
CLAMPING += ["int4:block=4,rule=fit", "uint3:block=4,rule=minmax", "e5m1", "e8m0"]


@pytest.mark.parametrize("number", [1e-60, 0.1, 1e200])
def test_numbers_keep_f64_where_the_arithmetic_has_it(number):
    one = np.ones((1, 1))
    assert fpjit.matmul(one, one, alpha=number, to="f64") == number
    assert fpjit.matmul(one, 0 * one, beta=number, out=one.copy()) == number
    kernel = fpjit.compile(f"""
        %x = input f64
        %p = parameter
        %a = gemm %x, %x, alpha={number} to f64
        %b = mul %x, %p
        %c = mul %x, {number}
        output %a
        output %b
        output %c
    """)
    assert [float(y[0, 0]) for y in kernel(x=one, p=number).values()] == [number] * 3


def test_numbers_are_rounded_to_f32_elsewhere():
    x = np.float32([[3]])
    assert_same(fpjit.matmul(x, x, alpha=0.1), x * x * np.float32(0.1))


def test_a_clamping_spec_keeps_the_top_of_f16_finite():
    assert fpjit.simulate(np.float16([57344, -57344]), "mxfp4:rule=fit").tolist() == [65504, -65504]
    q = fpjit.ScalingState("e4m3").quantize(np.float16([64000]))
    assert fpjit.dequantize(q, dtype="f16") == 65504


@pytest.mark.parametrize("spec", CLAMPING)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_no_round_trip_through_a_clamping_spec_overflows(spec, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    x = (top * np.linspace(0.5, 1, 65)[:, None] * [1, 0.9, 0.1, 0]).astype(dtype)
    y = fpjit.simulate(x, spec)
    assert np.isfinite(y.astype(np.float32)).all()
    assert_same(fpjit.dequantize(fpjit.quantize(x, spec), dtype=dtype), y)


def test_what_is_truly_too_large_still_overflows():
    assert fpjit.dequantize(fpjit.quantize([2.0**17], "mxfp4"), dtype="f16") == np.inf
    assert fpjit.simulate([np.inf, 1], "e5m2", scales=2.0).tolist() == [np.inf, 1]
    assert fpjit.dequantize(np.uint16([65535]), dtype="f16") == np.inf


def test_a_scaling_state_warms_up_again_after_an_overflow():
    state = fpjit.ScalingState("e4m3", window=16)
    for value in [1] * 17 + [np.inf]:
        state.quantize([value])
    assert state.warming_up and state.amax.tolist() == [0] + [1] * 15
    for copy in (fpjit.ScalingState.restore(state.save()), state):
        for step in range(16):
            assert copy.warming_up and fpjit.dequantize(copy.quantize([100])) == 96, step
        assert not copy.warming_up


@pytest.mark.parametrize(("name", "top"), [("binary9p1se", np.inf), ("binary9p1sf", 2.0**127)])
def test_p3109_with_eight_exponent_bits_and_a_sign(name, top):
    spec = fpjit.Spec(name)
    positive = [0, *(2.0**n for n in range(-127, 127)), top]
    np.testing.assert_array_equal(spec.values, [*positive, np.nan, *(-v for v in positive[1:])])
    assert fpjit.Spec(str(spec)) is spec
    assert fpjit.simulate([-5.0, 2.0**-127], spec).tolist() == [-4, 2.0**-127]


@pytest.mark.parametrize("maximum", [0, np.inf, np.nan])
def test_delayed_scaling_keeps_its_scale_where_transformer_engine_does(maximum):
    state = fpjit.ScalingState("e4m3", window=1, in_time=False)
    for x in (10, maximum, 10**6):
        q = state.quantize(np.float32([x]))
    assert state.scale == 32 and fpjit.dequantize(q) == 448 / 32


def test_dropped_tables_are_freed():
    growth = run_python("""
import resource, fpjit
def peak(first, end):
    for n in range(first, end):
        fpjit.Spec(f"table:values=({','.join(str(n + i) for i in range(256))}),block=4").element
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(-peak(0, 1000) + peak(1000, 12000))
""")
    assert int(growth) < 2000
