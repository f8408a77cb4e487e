"""The signatures in the manual are those of the code."""

import inspect
import re
from pathlib import Path

import pytest

import fpjit
import fpjit.torch

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [("python.md", fpjit), ("torch.md", fpjit.torch)]
CALL = re.compile(r"`([\w.]+)\(([\w=, ]*)\)`")


def find(package, path):
    found = package
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def parameters(function, is_keyword_only):
    found = inspect.signature(function).parameters.values()
    return [each.name for each in found if (each.kind is each.KEYWORD_ONLY) == is_keyword_only]


def table_rows(page):
    """The functions and the options' cell of each row in the table of calls."""
    table = re.search(
        r"^\| \w+ \| Options \|.*\n.*\n((?:\|.*\n)+)", (DOCS / page).read_text(), re.M
    )
    return [row.split("|")[1:3] for row in table[1].splitlines()]


@pytest.mark.parametrize(("page", "package"), PAGES)
def test_arguments_have_their_names_order_and_defaults(page, package):
    calls = [
        (find(package, name), given) for name, given in CALL.findall((DOCS / page).read_text())
    ]
    calls = [(function, given) for function, given in calls if function]
    assert len(calls) >= 7
    for function, given in calls:
        real = inspect.signature(function).parameters
        written = [item.partition("=") for item in given.split(", ") if item]
        assert [name for name, _, _ in written] == list(real)[: len(written)], function
        assert len(written) >= len(parameters(function, False)), function
        for name, _, default in written:
            assert default in ("", repr(real[name].default)), function


@pytest.mark.parametrize(("page", "package"), PAGES)
def test_the_table_lists_every_option(page, package):
    above = set()
    for calls, cell in table_rows(page):
        functions = [find(package, name) for name, _ in CALL.findall(calls)]
        listed = set(re.findall(r"(?<!for )`(\w+)`", cell)) | (above if "same" in cell else set())
        if not cell.startswith(" See "):
            assert listed == {name for each in functions for name in parameters(each, True)}, calls
        above = listed
