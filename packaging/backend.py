"""scikit-build-core's build backend, with auditwheel to say which C library a wheel needs."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    with tempfile.TemporaryDirectory() as built:
        wheel = Path(built, build.build_wheel(built, config_settings, metadata_directory))
        tagged = Path(built, "tagged")
        repair = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", str(tagged)]
        subprocess.run([*repair, str(wheel)], check=True)
        [result] = tagged.iterdir()
        Path(wheel_directory).mkdir(parents=True, exist_ok=True)
        Path(wheel_directory, result.name).write_bytes(result.read_bytes())
        return result.name
