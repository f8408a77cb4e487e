"""The commands of the pages that teach print what those show."""

import doctest
import re
import shlex
from pathlib import Path

import pytest
from test_blocks import FENCE, ROOT, command


@pytest.mark.parametrize(
    ("page", "program", "count"),
    [("tutorial.md", "cast.fpir", 7), ("formats.md", "halves.fpir", 2)],
)
def test_the_commands_print_what_is_shown(page, program, count):
    text = (ROOT / "docs" / page).read_text()
    Path(program).write_text(dict(FENCE.findall(text))["fpir"])
    shown = re.findall(r"^    \$ fpjit (.*)\n((?:    .*\n)+)", text, re.MULTILINE)
    assert len(shown) == count
    loosely = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for words, expected in shown:
        found = command(*shlex.split(words))
        assert doctest.OutputChecker().check_output(expected, found, loosely), (words, found)
