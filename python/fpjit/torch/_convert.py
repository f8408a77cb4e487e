"""Converts or packs all of a model's weights in one call. If one fails, nothing changes."""

import copy
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, TypeAlias, TypeVar

from torch import nn

from .._classify import LINEAR, TRANSPOSED, own_layers
from .._qtensor import QTensor
from ._calibration import calibrate
from ._codes import planes_of, spec_of
from ._install import install
from ._layer import check_role, role_name
from ._loading import accept_saved_codes
from ._orientation import by_outputs
from ._packed_weight import PackedWeight
from ._quantizer import FakeQuantize, Rounding, as_quantizer
from ._recipe import Recipe, RoundedProducts, as_recipe
from ._selection import (
    Patterns,
    Plan,
    Slot,
    Weight,
    check_roundable,
    covered,
    find_weights,
    read_plan,
    summary,
)
from ._use import Roles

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


def choose(
    model: nn.Module,
    found: list[Weight],
    weights: Rounding | Plan,
    named: set[Weight],
    skip: Patterns,
) -> dict[Weight, Pattern]:
    """The weights that a call takes, each with the pattern for its own rounding."""
    skipped = covered(model, found, "skip", skip)
    plan = read_plan(weights, model, found) if isinstance(weights, Mapping) else {}
    usual = KEEP if isinstance(weights, Mapping) else as_pattern(weights)
    chosen = {
        weight: as_pattern(plan[weight]) if weight in plan else usual
        for weight in found
        if weight.role == "weight" or weight.is_converted or weight in named or plan.get(weight)
        if weight not in skipped and not weight.is_packed
    }
    if not chosen:
        raise ValueError(
            "the model has no weight left to round: also= takes embeddings, heads and the like"
        )
    return chosen


def own_rounding(held: Any, pattern: Pattern, name: str, role: str) -> Any:
    if pattern is KEEP:
        return held
    return None if pattern is None else pattern._copy_for(path_of(name, role))


def path_of(name: str, role: str) -> str:
    module, _, leaf = name.rpartition(".")
    return f"{module}.{role_name(leaf, role)}"


def encoders_of(chosen: dict[Weight, Pattern]) -> dict[Weight, FakeQuantize]:
    """Of the weights that are given a spec, or have one already."""
    found = {}
    for weight, pattern in chosen.items():
        held = next(filter(None, (slot.inference_roles.weights for slot in weight.slots)), None)
        if (encoder := own_rounding(held, pattern, weight.names[0], "weights")) is not None:
            found[weight] = encoder
    return found


def working_copy(model: Model) -> Model:
    """A single linear layer stays as it is, and a new one shares its parameters."""
    layer = own_layers(model).get("weight") if isinstance(model, nn.Module) else None
    if layer not in (LINEAR, TRANSPOSED):
        return model
    made = object.__new__(type(model))
    for key, value in vars(model).items():
        vars(made)[key] = copy.copy(value) if isinstance(value, dict | set) else value
    return made


def report(found: list[Weight], verb: str, taken: list[Weight], quiet: bool) -> None:
    if not quiet:
        print(summary(found, verb, taken), file=sys.stderr)


def convert(
    model: Model,
    *,
    weights: Rounding | Plan = KEEP,
    activations: Rounding = KEEP,
    gradients: Rounding = KEEP,
    recipe: Recipe | str | Omitted | None = KEEP,
    calibration: Iterable[Any] | None = None,
    also: Patterns = (),
    skip: Patterns = (),
    quiet: bool = False,
) -> Model:
    """Makes the model's forward pass see rounded weights, in place, and returns the model.

    It takes the weights that `fpjit quantize` does. `also` and `skip` have shell patterns for the
    names of modules or parameters, such as "lm_head" and "*.attn". One line on standard error
    says what share is rounded, unless it is `quiet`.

    The parameters stay the same objects, so ties and optimizers hold. Each layer gets its own copy
    of a ScalingState or a FakeQuantize. A role that is left out keeps a converted layer's rounding,
    and None turns it off. `weights` may be a plan, which maps parameters' names to specs or None.

    In place of the three roles, `recipe` rounds the operands of each linear product for itself. It
    is a Recipe, "fp8", "mxfp8" or "nvfp4".

    `calibration` has batches of inputs: tensors, or tuples or mappings of the model's arguments.
    The weights then get the codes that best keep their layers' outputs on those.
    """
    rule = recipe if recipe is KEEP or recipe is None else as_recipe(recipe)
    if isinstance(rule, Recipe):
        if any(role is not KEEP and role is not None for role in (weights, activations, gradients)):
            raise ValueError(
                "a recipe has its own specs: give no weights, activations or gradients"
            )
        weights = activations = gradients = None
    model = working_copy(model)
    found = find_weights(model)
    named = covered(model, found, "also", also)
    chosen = choose(model, found, weights, named, skip)
    others = {"activations": as_pattern(activations), "gradients": as_pattern(gradients)}
    if isinstance(others["gradients"], FakeQuantize):
        check_role("gradients", others["gradients"])
    if isinstance(rule, Recipe):
        for weight in named & chosen.keys():
            if not weight.is_linear:
                raise ValueError(f"also has {weight.names[0]}, but a recipe is for linear layers")
        chosen = {weight: None for weight in chosen if weight.is_linear}
        if not chosen:
            raise ValueError("a recipe is for linear layers, and the model has none")
    for weight in chosen:
        check_roundable(weight)
    if calibration is not None:
        chosen |= calibrate(model, encoders_of(chosen), calibration, quiet)
    changes = [
        (slot, weight.layer, converted(weight, slot, pattern, others, rule))
        for weight, pattern in chosen.items()
        for slot in weight.slots
    ]
    for change in changes:
        install(*change)
    report(found, "rounded", [weight for weight in found if weight.is_rounded], quiet)
    return model


def converted(
    weight: Weight,
    slot: Slot,
    pattern: Pattern,
    others: dict[str, Pattern],
    rule: Recipe | Omitted | None,
) -> Roles:
    held, name = slot.roles, weight.slots[slot]
    # Under the first name, so that tied layers draw alike.
    roles = Roles(own_rounding(held.weights, pattern, weight.names[0], "weights"))
    if not slot.has_products:
        return roles
    for role, other in others.items():
        roles = roles._replace(**{role: own_rounding(getattr(held, role), other, name, role)})
    recipe = held.recipe if rule is KEEP else None
    if isinstance(rule, Recipe):
        recipe = RoundedProducts(rule, name.removesuffix(".weight"))
    if recipe is not None and roles != Roles():
        raise ValueError(f"{name} has a recipe, and so takes no role: pass recipe=None to drop it")
    return roles._replace(recipe=recipe)


def packed_as(weight: Weight, q: QTensor) -> PackedWeight:
    facts = weight.layer, weight.tensor.shape, weight.tensor.dtype
    return PackedWeight._of(weight.form_for(spec_of(q)), planes_of(q), *facts)


def encoded(weight: Weight, encoder: FakeQuantize) -> PackedWeight:
    tensor, layer = weight.tensor, weight.layer
    if tensor.is_meta:
        form = weight.form_for(str(encoder.spec))
        return PackedWeight._blank(form, "meta", layer, tensor.shape, tensor.dtype)
    try:
        return packed_as(weight, encoder._encode(by_outputs(tensor.detach(), layer)))
    except ValueError as error:
        raise ValueError(f"{weight.names[0]}: {error}") from None


def pack(
    model: Model,
    *,
    weights: Rounding | Plan = KEEP,
    activations: Rounding = KEEP,
    calibration: Iterable[Any] | None = None,
    also: Patterns = (),
    skip: Patterns = (),
    quiet: bool = False,
) -> Model:
    """Replaces the model's weights by PackedWeights, in place, and returns the model.

    The options mean what they do to convert. A weight with no spec is not packed. The model's
    load_state_dict then also takes what fpjit.load reads from a quantized file.
    """
    model = working_copy(model)
    found = find_weights(model)
    chosen = choose(model, found, weights, covered(model, found, "also", also), skip)
    rounding = as_pattern(activations)
    changes: list[tuple[Slot, int, Roles]] = []
    encoders = encoders_of(chosen)
    for weight in chosen:
        encoder = encoders.get(weight)
        if encoder is None and rounding is KEEP and not weight.is_converted:
            continue
        check_roundable(weight)
        for slot, name in weight.slots.items():
            own = own_rounding(slot.inference_roles.activations, rounding, name, "activations")
            gradients = slot.roles.gradients if encoder is None else None
            roles = Roles(None, own if slot.has_products else None, gradients)
            changes.append((slot, weight.layer, roles))
    if not encoders:
        raise ValueError("no layer has a spec for its weights: give one, as in weights='mxfp4'")
    if calibration is not None:
        encoders |= calibrate(model, encoders, calibration, quiet)
    codes = {weight: encoded(weight, encoders.pop(weight)) for weight in list(encoders)}
    for weight, made in codes.items():
        weight.tensor = made
        for slot in weight.slots:
            slot.module._parameters[slot.name] = weight.tensor
    for change in changes:
        install(*change)
    accept_saved_codes(model)
    report(found, "packed", [weight for weight in found if weight.is_packed], quiet)
    return model
