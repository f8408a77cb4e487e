import os
import tempfile

# The package reads this when it is imported.
cache = tempfile.TemporaryDirectory()
os.environ["FPJIT_CACHE_DIR"] = cache.name
