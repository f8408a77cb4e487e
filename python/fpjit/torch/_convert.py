"""Converts all of a model's linear layers in one call."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeAlias, TypeVar, cast

from torch import nn

from ._layers import check_replaceable, find_layers, replace_layers, weight_by_outputs
from ._linear import Linear, RoundedProduct, TransposedLinear
from ._loading import accept_qtensors
from ._packed_linear import PackedLinear
from ._packed_weight import PackedWeight
from ._plans import Plan, read_plan
from ._quantizer import FakeQuantize, Rounding, as_quantizer
from ._recipe import Recipe, RoundedProducts, as_recipe

Model = TypeVar("Model", bound=nn.Module)


class Omitted(Enum):
    """The default of a role, for which None means no rounding."""

    KEEP = "keep"

    def __repr__(self) -> str:
        return "<keep>"


KEEP = Omitted.KEEP
Pattern: TypeAlias = FakeQuantize | Omitted | None


def as_pattern(given: Rounding) -> Pattern:
    return KEEP if given is KEEP else as_quantizer(given)


def weight_patterns(
    weights: Rounding | Plan, model: nn.Module, layers: dict[nn.Module, list[str]]
) -> dict[nn.Module, Pattern]:
    if not isinstance(weights, Mapping):
        return dict.fromkeys(layers, as_pattern(weights))
    planned = read_plan(weights, model, layers)
    return {layer: as_pattern(planned.get(layer, KEEP)) for layer in layers}


def rounding_for(layer: nn.Module, name: str, role: str, pattern: Pattern) -> Rounding:
    if pattern is KEEP:
        return getattr(layer, role) if isinstance(layer, RoundedProduct) else None
    return None if pattern is None else pattern._copy_for(f"{name}.{role}")


def recipe_for(layer: nn.Module, name: str, recipe: Recipe | Omitted | None) -> nn.Module | None:
    if recipe is KEEP:
        return layer._modules.get("recipe")
    return None if recipe is None else RoundedProducts(recipe, name)


def inference_rounding(layer: nn.Module, name: str, role: str, pattern: Pattern) -> Rounding:
    recipe: Any = layer._modules.get("recipe")
    if pattern is KEEP and recipe is not None:
        return recipe.y[("activations", "weights").index(role)]
    return rounding_for(layer, name, role, pattern)


def with_same_parameters(layer: Any) -> RoundedProduct:
    made: RoundedProduct = TransposedLinear()
    if isinstance(layer, nn.Linear):
        made = Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    made.weight, made.bias = layer.weight, layer.bias
    return made


def convert(
    model: Model,
    *,
    weights: Rounding | Plan = KEEP,
    activations: Rounding = KEEP,
    gradients: Rounding = KEEP,
    recipe: Recipe | str | Omitted | None = KEEP,
    skip: str | Iterable[str] = (),
) -> Model:
    """Makes each linear layer of the model round as Linear does, in place, and returns the model.

    The parameters stay the same objects, so ties and optimizers hold. Each layer gets its own copy
    of a ScalingState or a FakeQuantize. A role that is left out keeps a converted layer's rounding,
    and None turns it off. `weights` may be a plan, which maps parameters' names to specs or None.
    `skip` has shell patterns for the names of modules or parameters, such as "*.attn".

    In place of the three roles, `recipe` rounds the operands of each product for itself. It is a
    Recipe, "fp8", "mxfp8" or "nvfp4".
    """
    chosen = recipe if recipe is KEEP or recipe is None else as_recipe(recipe)
    if isinstance(chosen, Recipe):
        if any(role is not KEEP and role is not None for role in (weights, activations, gradients)):
            raise ValueError(
                "a recipe has its own specs: give no weights, activations or gradients"
            )
        weights = activations = gradients = None
    layers = find_layers(model, skip)
    for_weights = weight_patterns(weights, model, layers)
    others = {"activations": as_pattern(activations), "gradients": as_pattern(gradients)}
    replacements: dict[nn.Module, nn.Module] = {}
    for layer, names in layers.items():
        check_replaceable(layer, names[0])
        replacements[layer] = made = with_same_parameters(layer)
        made.recipe = recipe_for(layer, names[0], chosen)
        for role, pattern in {"weights": for_weights[layer], **others}.items():
            setattr(made, role, rounding_for(layer, names[0], role, pattern))
    return cast(Model, replace_layers(model, replacements))


def pack(
    model: Model,
    *,
    weights: Rounding | Plan = KEEP,
    activations: Rounding = KEEP,
    skip: str | Iterable[str] = (),
) -> Model:
    """Makes each linear layer of the model a PackedLinear, in place, and returns the model.

    The options mean what they do to convert. A layer with no spec for its weights is not packed.
    The model's load_state_dict then also takes what fpjit.load reads from a quantized file.
    """
    layers = find_layers(model, skip)
    for_weights, for_activations = weight_patterns(weights, model, layers), as_pattern(activations)
    replacements: dict[nn.Module, nn.Module] = {}
    packed: dict[tuple[Any, ...], PackedWeight] = {}
    layer: Any
    for layer, names in layers.items():
        encoder = inference_rounding(layer, names[0], "weights", for_weights[layer])
        if encoder is None:
            continue
        check_replaceable(layer, names[0])
        tie = id(layer.weight), isinstance(layer, nn.Linear), encoder.spec
        if tie not in packed:
            packed[tie] = PackedWeight(encoder._encode(weight_by_outputs(layer)))
        rounding = inference_rounding(layer, names[0], "activations", for_activations)
        replacements[layer] = made = PackedLinear(packed[tie], layer.bias, activations=rounding)
        made._loads_transpose = not isinstance(layer, nn.Linear)
    if not replacements:
        raise ValueError("no layer has a spec for its weights: give one, as in weights='mxfp4'")
    for layer in layers.keys() - replacements.keys():
        if isinstance(layer, RoundedProduct):
            layer.weights = None
            if (products := layer._modules.get("recipe")) is not None:
                cast(Any, products).y[1] = None
    model = cast(Model, replace_layers(model, replacements))
    accept_qtensors(model)
    return model
