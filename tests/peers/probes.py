"""Inputs that reach every rounding decision, and a comparison that allows no difference."""

import numpy as np
from numpy.testing import assert_array_equal


def every_f32_boundary():
    """Each value and tie of every format up to bf16, with the f32 on either side of it."""
    high = np.arange(1 << 16, dtype=np.uint32) << 16
    low = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    return (high[:, None] | low).view(np.float32).ravel()


def around(values, dtype):
    """The values, ties and random points between them, their neighbours, and all that lies past."""
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    top = grid[-1]
    past = np.append(top + (top - grid[-2]) * np.float64([1, 2]), top * np.float64([1.5, 2, 4]))
    grid = np.unique(np.append(grid, past))
    places = np.append([0, 0.25, 0.5, 0.75], np.random.default_rng(1).random(4))
    points = grid[:-1, None] + np.diff(grid)[:, None] * places
    with np.errstate(over="ignore"):
        points = np.append(points, np.finfo(np.float32).max).astype(dtype)
        beside = [np.nextafter(points, dtype(side)) for side in (0, np.inf)]
    return np.concatenate([points, *beside, dtype([np.inf, np.nan])])


def assert_same_values(ours, theirs):
    """Zeros must have one sign. NaN's sign and payload are free."""
    assert_array_equal(ours, theirs, strict=True)
    assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))
