"""A bool is never read as 0 or 1."""

import numpy as np
import pytest

import fpjit
from fpjit import QTensor

X = np.float32([[1, 2, 3]])
GAIN = "%x = input f32\n%gain = parameter\n%y = mul %x, %gain\noutput %y"


@pytest.mark.parametrize("switch", [False, True, np.True_])
@pytest.mark.parametrize(
    ("name", "key"),
    [("scales", "block"), ("zeros", "zeros=yes"), ("tensor_scale", "tensor_scale=yes")],
)
def test_a_switch_for_a_grid_points_to_the_specs_key(name, key, switch):
    spec, given = "uint8:block=32", {"scales": 1, name: switch}
    for call in (
        lambda: fpjit.quantize(X, spec, **given),
        lambda: fpjit.simulate(X, spec, **given),
        lambda: QTensor(spec, 3, [1, 2, 3], **given),
        lambda: QTensor.from_array(np.uint8([1, 2, 3]), spec, **given),
    ):
        with pytest.raises(TypeError, match=f"{name} takes numbers.*key {key}"):
            call()


def test_the_key_does_what_the_switch_meant():
    assert fpjit.simulate(X, "nvfp4:tensor_scale=no").tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scale_codes", lambda: QTensor("mxfp4", 2, [0], scale_codes=True)),
        ("scales", lambda: fpjit.quantize(X, "mxfp4", scales=[True])),
        ("shape", lambda: QTensor("e4m3", True, [0])),
        ("x", lambda: fpjit.simulate([True, False], "e4m3")),
        ("seed", lambda: fpjit.simulate(X, "e4m3:round=stochastic", seed=True)),
        ("bias", lambda: fpjit.matmul(X, X.T, bias=True)),
        ("alpha", lambda: fpjit.matmul(X, X.T, alpha=False)),
        ("beta", lambda: fpjit.matmul(X, X.T, beta=False)),
        ("promote", lambda: fpjit.matmul(X, X.T, acc="bf16", promote=True)),
        ("margin", lambda: fpjit.ScalingState("e4m3", margin=True)),
        ("limit", lambda: fpjit.dge(X, "e2m1", limit=True)),
        ("gain", lambda: fpjit.compile(GAIN)(x=X, gain=True)),
        ("threads", lambda: fpjit.set_num_threads(True)),
        ("budget", lambda: fpjit.tune(X, X.T, budget=True)),
        ("rotate", lambda: fpjit.sweep(X, rotate=True)),
    ],
)
def test_no_other_number_takes_one(name, call):
    with pytest.raises(TypeError, match=f"{name} (must|takes)"):
        call()
