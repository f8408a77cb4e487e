"""fpjit.fit_table: the table that suits a tensor or a model."""

import math
import os
from collections.abc import Mapping
from typing import Any

from . import _c, _context
from ._arrays import ArrayLike
from ._casts import dequantize
from ._classify import classify, is_convolution, is_turned, layers_of
from ._files import load
from ._grids import read_importance
from ._launch import seed_pointer
from ._operands import read
from ._place import check_together
from ._qtensor import QTensor
from ._spec import Spec, SpecLike, as_spec, from_handle


def by_outputs(weight: Any, layer: int) -> Any:
    weight = dequantize(weight) if isinstance(weight, QTensor) else weight
    if is_convolution(layer):
        weight = weight.reshape(len(weight), math.prod(weight.shape[1:]))
    return weight.swapaxes(-1, -2) if is_turned(layer) else weight


def weights_of(model: Any) -> dict[str, Any]:
    """Those that `fpjit quantize` takes."""
    tensors = load(model) if isinstance(model, str | os.PathLike) else model.state_dict()
    shapes = {name: tuple(x.shape) for name, x in tensors.items() if hasattr(x, "shape")}
    verdicts = classify(shapes, layers_of(model))
    found = {
        name: by_outputs(tensors[name], layer)
        for name, (role, layer) in verdicts.items()
        if role == "weight"
    }
    if not found:
        raise ValueError("the model has no weight of a layer to fit a table to")
    return found


def fit_table(
    source: Any,
    like: SpecLike = "nf4",
    *,
    importance: ArrayLike | Mapping[str, ArrayLike] = None,
    seed: int | None = None,
) -> Spec:
    """Returns `like`, with the table of as many bits that has the least squared error.

    The source is an array, a mapping of arrays, a PyTorch module or a checkpoint's path. One table
    serves all of it. For any but an array, `importance` maps the tensors' names to theirs.
    """
    if isinstance(source, str | os.PathLike) or hasattr(source, "state_dict"):
        source = weights_of(source)
    elif not isinstance(source, Mapping):
        source, importance = {"x": source}, None if importance is None else {"x": importance}
    if not source:
        raise ValueError("there is no tensor to fit a table to")
    operands = [read(x, name) for name, x in source.items()]
    weights = []
    if importance is not None:
        if not isinstance(importance, Mapping):
            raise TypeError("for several tensors, importance must map their names to arrays")
        if odd := importance.keys() ^ source.keys():
            raise ValueError(f"importance must name just the tensors, unlike with {min(odd)!r}")
        weights = [
            read_importance(importance[name], x) for name, x in zip(source, operands, strict=True)
        ]
    check_together([x.layout.place for x in operands + weights])
    place = operands[0].layout.place
    tensors, importances = (
        (_c.Tensor * len(some))(*(x.tensor() for x in some)) if some else None
        for some in (operands, weights)
    )
    options = _c.CastOptions(seed=seed_pointer(seed), stream=place.stream())
    arguments = tensors, importances, len(operands), as_spec(like)._handle, options
    return from_handle(
        _c.Owned(_c.spec_free, _c.fit_table, place.context or _context.current, *arguments)
    )
