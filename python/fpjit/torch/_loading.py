"""Lets a model load the QTensors of a quantized file into its plain parameters."""

from typing import Any

import torch
from torch import nn

from .._casts import dequantize
from .._qtensor import QTensor


def dequantize_on_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for register_load_state_dict_pre_hook. Packed layers' codes pass it unchanged."""
    parameters = module.named_parameters(remove_duplicate=False)
    for name, tensor in (*parameters, *module.named_buffers(remove_duplicate=False)):
        saved = state.get(prefix + name)
        if isinstance(saved, QTensor):
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            state[prefix + name] = torch.as_tensor(dequantize(saved, dtype=dtype)).to(tensor.dtype)


def accept_qtensors(model: nn.Module) -> None:
    hooks = (
        getattr(wrapper, "hook", None) for wrapper in model._load_state_dict_pre_hooks.values()
    )
    if dequantize_on_load not in hooks:
        model.register_load_state_dict_pre_hook(dequantize_on_load)  # type: ignore[no-untyped-call]
