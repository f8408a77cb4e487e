"""In processes of their own, since JAX's threads do not suit the tests that fork."""

from helpers import run_python

START = """
import jax, jax.numpy as jnp, numpy as np, pytest, fpjit
x = jnp.array([[0.3, 1, 2.2, 4, 7], [-0.3, 0, 1.4, 3, 5.5]])
rounded = [[0.5, 1, 2, 4, 6], [-0.5, 0, 1.5, 3, 6]]
"""


def test_an_immutable_array_is_never_written():
    run_python(f"""{START}
for out in (x, x[0, 0]):
    with pytest.raises(ValueError, match="read-only"):
        fpjit.simulate(out, "e2m1", out=out)
assert x[0, 0] == np.float32(0.3)
""")


def test_results_have_the_dtype_that_was_asked_for():
    run_python(f"""{START}
y = fpjit.dequantize(fpjit.quantize(x, "e2m1"), dtype=jnp.bfloat16)
assert isinstance(y, jax.Array) and y.dtype == jnp.bfloat16 and y.tolist() == rounded
with pytest.raises(TypeError, match="turns float64 into float32"):
    fpjit.matmul(x, x.T, to="f64")
jax.config.update("jax_enable_x64", True)
assert fpjit.matmul(x, x.T, to="f64").dtype == jnp.float64
""")


def test_fp4_arrays():
    run_python(f"""{START}
narrow = x.astype(jnp.float4_e2m1fn)
assert fpjit.dequantize(narrow).tolist() == rounded
y = fpjit.simulate(narrow, "int4:round=zero")
assert y.dtype == narrow.dtype and y.tolist() == np.trunc(rounded).tolist()
""")
