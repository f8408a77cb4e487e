import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_checked(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def run():
    return run_checked


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree as it stands, outside the checkout."""
    path = tmp_path_factory.mktemp("repository") / "fpjit"
    shutil.copytree(ROOT, path, ignore=shutil.ignore_patterns("build", "dist", ".git"))
    git = ("git", "-C", path, "-c", "user.name=test", "-c", "user.email=test@example.org")
    run_checked(*git, "init", "--initial-branch=main")
    run_checked(*git, "add", "--all")
    run_checked(*git, "commit", "--no-gpg-sign", "--message=The working tree")
    return path
