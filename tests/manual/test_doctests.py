import doctest
import re
from pathlib import Path

import pytest
from test_blocks import block_with


@pytest.mark.parametrize(
    ("page", "least_examples"),
    [
        ("python.md", 21),
        ("torch.md", 21),
        ("sweep.md", 8),
        ("tutorial.md", 13),
        ("formats.md", 10),
        ("encoders.md", 19),
        ("rank.md", 10),
    ],
)
def test_the_examples_run_as_shown(page, least_examples):
    path = Path(__file__).parents[2] / "docs" / page
    Path("halves.fpir").write_text(block_with("fpir", "format halves"))
    # A blank line in place of each fence ends the output before it, and keeps the line numbers.
    text = re.sub(r"^```.*", "", path.read_text(), flags=re.MULTILINE)
    examples = doctest.DocTestParser().get_doctest(text, {}, path.name, str(path), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert failed == 0 and attempted >= least_examples
