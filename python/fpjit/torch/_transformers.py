"""Registers packed models with transformers, and mends the methods that would get them wrong.

A part of a model may be converted or packed, and cannot reach the whole. So those are wrapped
on the base class. They do nothing more for other models.
"""

import functools
import inspect
from typing import Any

from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from ._folders import read_state, save_in_layout
from ._install import install
from ._layer import RoundingLayer
from ._packed_weight import PackedWeight
from ._pretrained import METHOD, Config, Quantizer, describe
from ._selection import Slot


def is_packed(module: Any) -> bool:
    return module is not None and any(isinstance(x, PackedWeight) for x in module.parameters())


def saving_codes(save: Any) -> Any:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (layout := kwargs.pop("layout", METHOD)) != METHOD:
            if not is_packed(model):
                raise ValueError(f"the layout {layout} is for a model with packed weights")
            folder = args[0] if args else kwargs.pop("save_directory")
            return save_in_layout(model, folder, layout, *args[1:], **kwargs)
        # With an adapter loaded, transformers saves that alone.
        if not is_packed(model) or getattr(model, "_hf_peft_config_loaded", False):
            return save(model, *args, **kwargs)
        if getattr(model.config, "quantization_config", None) is not None:
            raise ValueError("a model cannot be saved with packed weights and another quantization")
        call = inspect.signature(save).bind(model, *args, **kwargs)
        config, state = describe(model, call.arguments.get("state_dict") or model.state_dict())
        call.arguments.update(state_dict=state, save_original_format=False)
        model.config.quantization_config = config
        try:
            return save(*call.args, **call.kwargs)
        finally:
            del model.config.quantization_config

    return save_pretrained


def reading_codes(load: Any) -> Any:
    @functools.wraps(load)
    def load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(load).bind(*args, **kwargs)
        quantizer = getattr(call.arguments.get("load_config"), "hf_quantizer", None)
        if isinstance(quantizer, Quantizer) and quantizer.reads_files:
            state, quantizer.quantized_values = read_state(call.arguments["checkpoint_files"])
            call.arguments["state_dict"] = state
        return load(*call.args, **call.kwargs)

    return load_pretrained_model


def keeping_rounding(resize: Any) -> Any:
    @functools.wraps(resize)
    def resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
        old = model.get_output_embeddings()
        is_resized = any(
            size
            for size in (*args[:2], kwargs.get("new_num_tokens"), kwargs.get("pad_to_multiple_of"))
        )
        if is_resized and (is_packed(old) or is_packed(model.get_input_embeddings())):
            raise ValueError("packed embeddings and heads cannot be resized: do that before pack")
        found = resize(model, *args, **kwargs)
        new = model.get_output_embeddings()
        if isinstance(old, RoundingLayer) and new is not old:
            for name, layer in old._layers.items():
                install(Slot(new, name, layer), layer, old._roles(name))
        return found

    return resize_token_embeddings


def counting_codes(measure: Any) -> Any:
    @functools.wraps(measure)
    def get_memory_footprint(model: Any, *args: Any, **kwargs: Any) -> Any:
        packed = (x for x in model.parameters() if isinstance(x, PackedWeight))
        saved = sum(x.numel() * x.element_size() - x.nbytes for x in packed)
        return measure(model, *args, **kwargs) - saved

    return get_memory_footprint


def register() -> None:
    register_quantization_config(METHOD)(Config)
    register_quantizer(METHOD)(Quantizer)
    base: Any = PreTrainedModel
    base.get_memory_footprint = counting_codes(base.get_memory_footprint)
    base.save_pretrained = saving_codes(base.save_pretrained)
    base.resize_token_embeddings = keeping_rounding(base.resize_token_embeddings)
    base._load_pretrained_model = staticmethod(reading_codes(base._load_pretrained_model))
