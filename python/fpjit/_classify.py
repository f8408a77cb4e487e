"""What a model's tensors are, by the rule of `fpjit quantize`."""

from collections.abc import Mapping
from ctypes import c_int, c_int64
from typing import Any, NamedTuple

from . import _c, _checks
from ._place import Shape

# The values of fpjit_layer.
UNKNOWN, LINEAR, TRANSPOSED, CONVOLUTION, TRANSPOSED_CONVOLUTION, EMBEDDING, OTHER = range(7)
LAYER_NAMES = (
    *("unknown", "linear", "transposed", "convolution", "transposed convolution"),
    *("embedding", "other"),
)
# Those of fpjit_role, in order.
ROLES = ("weight", "embedding", "head", "router", "adapter", "mask", "vector", "foreign", "other")

# By the names of classes in PyTorch and transformers.
LAYERS = {
    "Linear": LINEAR,
    "Conv1D": TRANSPOSED,
    "TransposedLinear": TRANSPOSED,
    **{f"Conv{rank}d": CONVOLUTION for rank in (1, 2, 3)},
    **{f"ConvTranspose{rank}d": TRANSPOSED_CONVOLUTION for rank in (1, 2, 3)},
    **dict.fromkeys(("Embedding", "EmbeddingBag"), EMBEDDING),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), OTHER),
}


class Verdict(NamedTuple):
    role: str
    layer: int


def is_convolution(layer: int) -> bool:
    return layer in (CONVOLUTION, TRANSPOSED_CONVOLUTION)


def is_turned(layer: int) -> bool:
    """Whether a row of the stored matrix belongs to an input."""
    return layer in (TRANSPOSED, TRANSPOSED_CONVOLUTION)


def own_layers(module: Any) -> dict[str, int]:
    kinds = [LAYERS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in LAYERS]
    # The fused experts of transformers say which way they lie.
    is_transposed = vars(module).get("is_transposed")
    if isinstance(is_transposed, bool) and not kinds:
        stacks = (name for name, x in module.named_parameters(recurse=False) if x.ndim == 3)
        return dict.fromkeys(stacks, TRANSPOSED if is_transposed else LINEAR)
    # The last three hold the weight under weight norm, spectral norm or pruning.
    names = ("weight", "weight_v", "weight_orig", "parametrizations.weight.original1")
    return dict.fromkeys(names, kinds[0]) if kinds else {}


def layers_of(model: Any) -> dict[str, int]:
    """A module knows what a file's names only suggest."""
    modules = model.named_modules(remove_duplicate=False) if hasattr(model, "named_modules") else ()
    return {
        f"{prefix}.{name}" if prefix else name: layer
        for prefix, module in modules
        for name, layer in own_layers(module).items()
    }


def classify(shapes: Mapping[str, Shape], known: Mapping[str, int]) -> dict[str, Verdict]:
    entries = [
        _c.FileEntry(
            name=_checks.text(name, "a tensor's name"),
            rank=len(shape),
            shape=(c_int64 * len(shape))(*shape),
            dtype=b"F32",
            layer=known.get(name, UNKNOWN),
        )
        for name, shape in shapes.items()
    ]
    roles, layers = (c_int * len(entries))(), (c_int * len(entries))()
    _c.classify((_c.FileEntry * len(entries))(*entries), len(entries), roles, layers)
    return {name: Verdict(ROLES[roles[i]], layers[i]) for i, name in enumerate(shapes)}
