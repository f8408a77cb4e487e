"""What programs were built against is still there. That the libraries export just what the headers
declare is a test of the command line's."""

from pathlib import Path

import pytest
from interface import current_interface

LISTED = set(Path(__file__).with_name("interface.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def current():
    return set(current_interface())


def test_nothing_was_changed_or_removed(current):
    assert sorted(LISTED - current) == []


def test_every_addition_is_listed(current):
    assert sorted(current - LISTED) == []


def test_no_new_field_leaves_padding(current):
    """An older library would take what a program left there for a field that it lacks."""
    assert sum(line.startswith("padding after") for line in current) == 30
