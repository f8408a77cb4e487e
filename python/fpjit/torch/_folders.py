"""A folder of quantized files as a model of transformers, and a packed model as compressed-tensors.

Such folders have a checkpoint's own names, so their tensors go through the model's conversions.
"""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._classify import is_convolution, is_turned
from .._files import load, save
from .._qtensor import QTensor
from ._codes import Form, planes_of, spec_of
from ._in_transit import InTransit, transposed
from ._install import install
from ._packed_state import codes_by_outputs
from ._packed_weight import PackedWeight
from ._quantizer import as_quantizer
from ._selection import Weight, counted, find_weights
from ._use import Roles

UNITS = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}


def read_state(files: list[str]) -> tuple[dict[str, Tensor], int]:
    """Also returns how many values are in codes."""
    found = {name: x for file in files for name, x in load(file, library="torch").items()}
    state = {
        name: InTransit(x, torch.float32) if isinstance(x, QTensor) else x
        for name, x in found.items()
    }
    return state, sum(x.numel() for x in state.values() if isinstance(x, InTransit))


def as_packed(weight: Weight) -> Any:
    held = weight.tensor
    if held.ndim < 2:
        return nn.Parameter(held.values())
    q, layer = codes_by_outputs(held.codes, weight.layer)
    form = Form(spec_of(q), q.shape, weight.form_for(spec_of(q)).is_prepacked, [])
    return PackedWeight._of(form, planes_of(q), layer, held.shape, held.dtype)


def pack_loaded(model: nn.Module, activations: str | None, values: int) -> None:
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if isinstance(buffer, InTransit):
                module._buffers[name] = buffer.values()
                values -= buffer.numel()
    rounding = as_quantizer(activations)
    for weight in find_weights(model):
        if not isinstance(weight.tensor, InTransit):
            continue
        values -= weight.tensor.numel()
        made = as_packed(weight)
        for slot, name in weight.slots.items():
            slot.module._parameters[slot.name] = made
            own = rounding._copy_for(name) if rounding and slot.has_products else None
            if isinstance(made, PackedWeight):
                install(slot, weight.layer, Roles(None, own))
    if values > 0:
        warnings.warn(
            f"{counted(values, 'quantized value')} of the files are not packed in this model: it "
            "has no place for them, or rearranges them in a way that only their floats allow",
            stacklevel=2,
        )


def common_activations(weights: list[Weight]) -> str:
    found = set()
    for weight in weights:
        for slot in weight.slots if weight.is_packed or weight.is_converted else ():
            own = slot.inference_roles.activations
            if not weight.is_packed:
                raise ValueError(f"{weight.names[0]} is converted: pack it to write this layout")
            if own and own._record().keys() != {"spec", "seed"}:
                raise ValueError(f"this layout has no state or clip for {weight.names[0]}'s inputs")
            found.add(own._spec if own else "none")
    if len(found) > 1:
        raise ValueError(f"this layout takes one spec for all activations, not {sorted(found)}")
    return found.pop()


def state_with_codes(model: Any, weights: list[Weight]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = model.state_dict()
    tied = getattr(model, "all_tied_weights_keys", {})
    for weight in weights:
        if weight.is_packed and is_convolution(weight.layer):
            raise ValueError(f"{weight.names[0]} is a convolution's, which this layout cannot hold")
        for name in weight.names:
            if weight.is_packed:
                q = weight.tensor.to_qtensor()
                q = transposed(q, -2, -1) if is_turned(weight.layer) else q
                state[name] = InTransit(q, weight.tensor.dtype)
            if tied.get(name) in weight.names:
                del state[name]
    # The rest of a packed layer's state is its planes, and that of its activations' rounding.
    own = {*dict(model.named_parameters(remove_duplicate=False))}
    own |= {*dict(model.named_buffers(remove_duplicate=False))}
    return {name: x for name, x in state.items() if name in own}


def save_in_layout(
    model: Any, folder: str | os.PathLike[str], layout: str, max_shard_size: int | str = "5GB"
) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    if isinstance(max_shard_size, str):
        max_shard_size = int(float(max_shard_size[:-2]) * UNITS[max_shard_size[-2:].upper()])
    weights = find_weights(model)
    activations = common_activations(weights)
    state = state_with_codes(model, weights)
    values = sum(x.numel() for x in state.values() if isinstance(x, InTransit))
    state = revert_weight_conversion(model, state)
    if values != sum(x.numel() for x in state.values() if isinstance(x, InTransit)):
        raise ValueError(
            "the model's files cut some weights within a block, so they lose their codes"
        )
    tensors = {name: x.codes if isinstance(x, InTransit) else x for name, x in state.items()}
    with tempfile.TemporaryDirectory() as like:
        model.config.dtype = model.dtype
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(like)
        if model.can_generate():
            model.generation_config.save_pretrained(like)
        save(Path(like, "model.safetensors"), {})
        save(
            folder,
            tensors,
            layout=layout,
            like=like,
            activations=activations,
            shard_bytes=max_shard_size,
        )
