"""Training and inference in any format, for PyTorch's models."""

from typing import Any

from .. import _pickles
from ._calibrated import CalibratedQuantize
from ._convert import convert, pack
from ._layer import RoundingLayer
from ._linear import Linear, PackedLinear, TransposedLinear
from ._loading import dequantize_on_load, repack_on_load
from ._on_import import after_import
from ._outliers import clip_outliers
from ._packed_weight import PackedWeight
from ._quantizer import FakeQuantize, fake_quantize
from ._recipe import Recipe, RoundedProducts

__all__ = [
    "CalibratedQuantize",
    "FakeQuantize",
    "Linear",
    "PackedLinear",
    "PackedWeight",
    "Recipe",
    "RoundedProducts",
    "RoundingLayer",
    "TransposedLinear",
    "clip_outliers",
    "convert",
    "dequantize_on_load",
    "fake_quantize",
    "pack",
    "repack_on_load",
]
_pickles.publish(__name__, __all__)


def _join_transformers() -> None:
    from ._transformers import register

    register()


# It takes seconds to import, and may not be installed.
after_import("transformers.modeling_utils", _join_transformers)


def __getattr__(name: str) -> Any:
    """The cache is built on transformers."""
    if name != "PackedCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._cache import PackedCache

    return PackedCache
