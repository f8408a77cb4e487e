import subprocess
import sys

import numpy as np

PLANES = ("codes", "scale_codes", "zeros", "tensor_scale")


def assert_same(found, expected):
    """The same shape, dtype and bits."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes(), f"{found} is not {expected}"


def assert_same_tensor(found, expected, to_numpy=np.asarray):
    assert (found.spec, found.shape) == (expected.spec, expected.shape)
    for name in PLANES:
        ours, theirs = getattr(found, name), getattr(expected, name)
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            assert_same(to_numpy(ours), theirs)


def run_python(program, **options):
    done = subprocess.run(
        [sys.executable, "-B", "-c", program], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
