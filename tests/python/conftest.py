import os
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# The package reads this when it is imported, which is before any fixture runs.
cache = tempfile.TemporaryDirectory()
os.environ["FPJIT_CACHE_DIR"] = cache.name

# An example's first run may compile, so its time means nothing.
settings.register_profile(
    "fpjit",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("fpjit")


@pytest.fixture
def normal():
    generator = np.random.default_rng(1)
    return lambda *shape: generator.standard_normal(shape).astype(np.float32)
