"""Converts all of a model's linear layers in one call."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from torch import nn

from ._layers import check_replaceable, find_layers, replace_layers, weight_by_outputs
from ._linear import Linear, RoundedProduct, TransposedLinear
from ._packed_linear import PackedLinear
from ._packed_weight import PackedWeight
from ._quantizer import FakeQuantize, Rounding, as_quantizer

Model = TypeVar("Model", bound=nn.Module)


def copy_for(pattern: FakeQuantize | None, name: str, role: str) -> FakeQuantize | None:
    return None if pattern is None else pattern._copy_for(f"{name}.{role}")


def with_same_parameters(layer: Any) -> RoundedProduct:
    made: RoundedProduct = TransposedLinear()
    if isinstance(layer, nn.Linear):
        made = Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    made.weight, made.bias = layer.weight, layer.bias
    return made


def convert(
    model: Model,
    *,
    weights: Rounding = None,
    activations: Rounding = None,
    gradients: Rounding = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Makes each linear layer of the model round as Linear does, in place, and returns the model.

    The parameters stay the same objects, so ties and optimizers hold. Each layer gets its own copy
    of a ScalingState or a FakeQuantize. `skip` has shell patterns for names, such as "*.attn".
    """
    given = {"weights": weights, "activations": activations, "gradients": gradients}
    patterns = {role: as_quantizer(rounding) for role, rounding in given.items()}
    replacements: dict[nn.Module, nn.Module] = {}
    for layer, names in find_layers(model, skip).items():
        check_replaceable(layer, names[0])
        replacements[layer] = made = with_same_parameters(layer)
        made._set_rounding(*(copy_for(patterns[role], names[0], role) for role in given))
    return cast(Model, replace_layers(model, replacements))


def pack(
    model: Model,
    *,
    weights: Rounding = None,
    activations: Rounding = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Makes each linear layer of the model a PackedLinear, in place, and returns the model.

    Where `weights` or `activations` is left out, a converted layer keeps its own, and a layer that
    then has no spec for its weights stays as it is.
    """
    for_weights, for_activations = as_quantizer(weights), as_quantizer(activations)
    replacements: dict[nn.Module, nn.Module] = {}
    packed: dict[tuple[Any, ...], PackedWeight] = {}
    layer: Any
    for layer, names in find_layers(model, skip).items():
        is_converted = isinstance(layer, RoundedProduct)
        own = (layer.weights, layer.activations) if is_converted else (None, None)
        encoder = copy_for(for_weights, names[0], "weights") or own[0]
        if encoder is None:
            continue
        check_replaceable(layer, names[0])
        tie = id(layer.weight), isinstance(layer, nn.Linear), encoder.spec
        if tie not in packed:
            packed[tie] = PackedWeight(encoder._encode(weight_by_outputs(layer)))
        rounding = copy_for(for_activations, names[0], "activations") or own[1]
        replacements[layer] = PackedLinear(packed[tie], layer.bias, activations=rounding)
    if not replacements:
        raise ValueError("no layer has a spec for its weights: give one, as in weights='mxfp4'")
    return cast(Model, replace_layers(model, replacements))
