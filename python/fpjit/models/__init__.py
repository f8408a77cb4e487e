"""Which format suits a model, by its own predictions. It needs the extra fpjit[models]."""

from importlib.util import find_spec

if not find_spec("torch"):
    raise ImportError("fpjit.rank needs PyTorch; install it with: pip install 'fpjit[models]'")

from .. import _pickles
from ._judge import Setting
from ._rank import rank
from ._ranking import Ranking
from ._results import Estimate, Finalist, Findings, Layer

__all__ = ["Estimate", "Finalist", "Findings", "Layer", "Ranking", "Setting", "rank"]
_pickles.publish(__name__, __all__)
