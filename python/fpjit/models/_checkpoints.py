"""A causal language model with plain floats, from a checkpoint in any layout.

Each function returns the model, the report of its loading, and the dtype to save it in.
"""

import os
from pathlib import Path
from typing import Any

import torch

from .._casts import dequantize
from .._files import layout_of_checkpoint, load
from .._qtensor import QTensor


def is_quantized(folder: str | os.PathLike[str]) -> bool:
    return any(Path(folder).glob("*.safetensors")) and bool(layout_of_checkpoint(folder))


def load_folder(name: str | os.PathLike[str]) -> tuple[Any, Any, torch.dtype]:
    import transformers
    from huggingface_hub import snapshot_download

    loader: Any = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(name)
    keys = ("quantization_config", "quantization", "compression_config")
    parts = (config, config.get_text_config())
    says_so = any(getattr(part, key, None) for part in parts for key in keys)
    if says_so and not os.path.isdir(name):
        name = snapshot_download(os.fspath(name), allow_patterns=["*.json", "*.safetensors"])
    if not says_so and not is_quantized(name):
        model, report = loader.from_pretrained(name, dtype="auto", output_loading_info=True)
        return model, report, model.dtype

    for part in parts:
        for key in keys:
            vars(part).pop(key, None)
    state = load(name, library="torch")
    for key, x in state.items():
        state[key] = dequantize(x) if isinstance(x, QTensor) else x
    stored = config.dtype or torch.float32
    with torch.device("meta"):
        kind = type(loader.from_config(config))
    model, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    return model, report, stored


def place_of_gguf(path: str | os.PathLike[str]) -> dict[str, str]:
    return {"pretrained_model_name_or_path": str(Path(path).parent), "gguf_file": Path(path).name}


def load_gguf(path: str | os.PathLike[str]) -> tuple[Any, Any, torch.dtype]:
    """transformers knows how each architecture's names and orders differ there."""
    import transformers

    layout_of_checkpoint(path)  # A damaged file gets our error, which names the cause.
    loader: Any = transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(
        **place_of_gguf(path), dtype=torch.float32, output_loading_info=True
    )
    return model, report, torch.float32
