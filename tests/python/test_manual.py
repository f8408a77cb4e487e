import doctest
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page", [DOCS / "python.md", DOCS / "torch.md"], ids=lambda page: page.name
)
def test_the_examples_run_as_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A blank line in place of each fence ends the output before it, and keeps the line numbers.
    text = re.sub(r"^```.*", "", page.read_text(), flags=re.MULTILINE)
    examples = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert failed == 0 and attempted > 20
