"""Only the suite python_torch_oldest runs this."""

from pathlib import Path

import torch


def test_this_is_the_oldest_pytorch_that_the_manual_names():
    version = ".".join(torch.__version__.split(".")[:2])
    manual = Path(__file__).parents[2] / "docs" / "torch.md"
    assert f"PyTorch {version} or newer" in manual.read_text()
