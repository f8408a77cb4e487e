"""The tutorial's commands print what it shows."""

import doctest
import re
import shlex
from pathlib import Path

from test_blocks import FENCE, ROOT, command

TEXT = (ROOT / "docs" / "tutorial.md").read_text()


def test_the_commands_print_what_is_shown():
    Path("cast.fpir").write_text(dict(FENCE.findall(TEXT))["fpir"])
    shown = re.findall(r"^    \$ fpjit (.*)\n((?:    .*\n)+)", TEXT, re.MULTILINE)
    assert len(shown) == 7
    loosely = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for words, expected in shown:
        found = command(*shlex.split(words))
        assert doctest.OutputChecker().check_output(expected, found, loosely), (words, found)
