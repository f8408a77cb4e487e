"""Hooks for load_state_dict, for codes that do not meet a packed weight, and floats that do."""

from typing import Any

import torch
from torch import Tensor, nn

from .._casts import dequantize
from .._qtensor import QTensor
from .._spec import as_spec
from ._arguments import tensor_text
from ._install import install
from ._packed_state import import_codes
from ._packed_weight import PackedWeight
from ._selection import Weight, find_weights
from ._use import Roles


def dequantize_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for register_load_state_dict_pre_hook. Packed layers' codes pass it unchanged."""
    parameters = module.named_parameters(remove_duplicate=False)
    for name, tensor in (*parameters, *module.named_buffers(remove_duplicate=False)):
        saved = state.get(prefix + name)
        if isinstance(saved, QTensor) and not isinstance(tensor, PackedWeight):
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            state[prefix + name] = torch.as_tensor(dequantize(saved, dtype=dtype)).to(tensor.dtype)


def repack_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook likewise. A packed model's state decides which of the weights are packed."""
    weights = find_weights(module)
    if not any(f"{prefix}{name}.spec" in state for weight in weights for name in weight.names):
        return
    for weight in weights:
        keys = {slot: prefix + name for slot, name in weight.slots.items()}
        packed = [slot for slot, key in keys.items() if f"{key}.spec" in state]
        plain = [slot for slot, key in keys.items() if is_float(state.get(key), weight)]
        changed, kept = (plain, packed) if weight.is_packed else (packed, plain)
        if not changed:
            continue
        made = (unpacked if weight.is_packed else as_saved)(weight, state, keys[changed[0]])
        for slot in keys.keys() - kept:
            slot.module._parameters[slot.name] = made
            activations = None if weight.is_packed else slot.inference_roles.activations
            install(slot, weight.layer, Roles(None, activations))


def is_float(saved: Any, weight: Weight) -> bool:
    is_plain = isinstance(saved, Tensor) and not isinstance(saved, PackedWeight)
    return is_plain and saved.is_floating_point() and saved.shape == weight.tensor.shape


def unpacked(weight: Weight, state: dict[str, Any], key: str) -> Any:
    old = weight.tensor
    return nn.Parameter(state[key].to(old.device, old.dtype, copy=True))


def as_saved(weight: Weight, state: dict[str, Any], key: str) -> Any:
    old, form = weight.tensor, weight.form_for(str(as_spec(tensor_text(state[f"{key}.spec"]))))
    made = PackedWeight._blank(form, old.device, weight.layer, old.shape, old.dtype)
    import_codes(made, dict(state), key)  # So that the old weight stays if the codes do not fit.
    return made


def accept_saved_codes(model: nn.Module) -> None:
    held = [getattr(wrapper, "hook", None) for wrapper in model._load_state_dict_pre_hooks.values()]
    for hook in (repack_on_load, dequantize_on_load):
        if hook not in held:
            model.register_load_state_dict_pre_hook(hook)  # type: ignore[no-untyped-call]
