"""Training and inference in any format, for PyTorch's models."""

from typing import Any

from .. import _pickles
from ._convert import convert, pack
from ._linear import Linear, TransposedLinear
from ._loading import dequantize_on_load
from ._outliers import clip_outliers
from ._packed_linear import PackedLinear
from ._packed_weight import PackedWeight
from ._quantizer import FakeQuantize, fake_quantize
from ._recipe import Recipe, RoundedProducts

__all__ = [
    "FakeQuantize",
    "Linear",
    "PackedLinear",
    "PackedWeight",
    "Recipe",
    "RoundedProducts",
    "TransposedLinear",
    "clip_outliers",
    "convert",
    "dequantize_on_load",
    "fake_quantize",
    "pack",
]
_pickles.publish(__name__, __all__)


def __getattr__(name: str) -> Any:
    """Only the cache needs transformers, which takes seconds to import."""
    if name != "PackedCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._cache import PackedCache

    return PackedCache
