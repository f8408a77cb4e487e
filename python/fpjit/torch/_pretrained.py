"""A packed model as a folder of transformers.

The files hold its state_dict. An empty tensor under each packed weight's own name makes a loader
fail that does not know fpjit. The config has a record for each weight that is packed or rounded.

A folder that `fpjit quantize` wrote has no records, and _folders reads it.
"""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._classify import LAYER_NAMES
from .._spec import as_spec
from ._codes import Form
from ._folders import pack_loaded
from ._install import install
from ._layer import role_name
from ._loading import accept_saved_codes
from ._orientation import shape_by_outputs
from ._packed_state import import_codes
from ._packed_weight import PackedWeight
from ._quantizer import FakeQuantize
from ._selection import Slot, Weight, find_weights
from ._use import Roles

METHOD, VERSION, FILES_VERSION = "fpjit", 1, 2
SAVED_ROLES = ("weights", "activations")


def record_of(weight: Weight, slot: Slot) -> dict[str, Any]:
    record: dict[str, Any] = {"layer": LAYER_NAMES[weight.layer]}
    if weight.is_packed:
        form = weight.tensor._codes.form
        record |= {
            "spec": form.spec,
            "prepacked": form.is_prepacked,
            "shape": [*weight.tensor.shape],
        }
    held = zip(SAVED_ROLES, slot.inference_roles, strict=False)
    return record | {role: rounding._record() for role, rounding in held if rounding}


def describe(
    model: nn.Module, state: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The quantization config, and the tensors to save in place of the model's state."""
    records: dict[str, Any] = {}
    dropped, stubs = set(), {}
    ties = getattr(model, "all_tied_weights_keys", {})
    for weight in find_weights(model):
        if weight.is_packed or weight.is_converted:
            records |= {name: record_of(weight, slot) for slot, name in weight.slots.items()}
        for name in weight.names:
            if weight.is_converted:  # The records hold the roundings' states.
                start, dot, leaf = name.rpartition(".")
                dropped |= {start + dot + role_name(leaf, role) for role in Roles._fields}
            if weight.is_packed and ties.get(name) in weight.names:
                dropped.add(name)
            elif weight.is_packed:
                stubs[name] = weight.tensor._data.new_empty(0, dtype=weight.tensor.dtype)
    kept = {key: x for key, x in state.items() if dropped.isdisjoint(parents(key))}
    return {"quant_method": METHOD, "version": VERSION, "tensors": records}, kept | stubs


def parents(key: str) -> list[str]:
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)]


class Config(QuantizationConfigMixin):
    def __init__(
        self, version: Any = None, tensors: Any = None, activations: Any = None, **_: Any
    ) -> None:
        if isinstance(version, int) and version > FILES_VERSION:
            raise ValueError(f"this model is of version {version}, and needs a newer fpjit")
        if version == FILES_VERSION:
            tensors, self.activations = {}, activations
        elif version != VERSION or not isinstance(tensors, dict):
            raise ValueError("fpjit's quantization_config needs a version and its tensors")
        for name, record in tensors.items():
            if not isinstance(record, dict) or record.get("layer") not in LAYER_NAMES:
                raise ValueError(f"quantization_config names no kind of layer for {name!r}")
        self.quant_method, self.version, self.tensors = METHOD, version, tensors  # type: ignore[assignment]


@dataclass
class Assemble:
    """Turns one weight's tensors into a PackedWeight, as transformers reads them."""

    form: Form
    layer: int
    keys: list[str]

    def convert(
        self, tensors: Any, source_patterns: list[str], full_layer_name: str, model: Any, **_: Any
    ) -> dict[str, Tensor]:
        state = {
            key: tensors[pattern][0]
            for key, pattern in zip(self.keys, source_patterns, strict=True)
            if pattern in tensors
        }
        shape = model.get_parameter(full_layer_name).shape
        form = self.form._replace(shape=shape_by_outputs(shape, self.layer))
        weight = PackedWeight._blank(form, "meta", self.layer, shape, state.pop(self.keys[0]).dtype)
        if missing := import_codes(weight, state, self.keys[0]):
            raise ValueError(f"the files lack {', '.join(missing)}")
        return {full_layer_name: weight}


class Quantizer(HfQuantizer):
    """It leaves a model as `pack` does, and then steps aside."""

    requires_calibration = True  # So that transformers refuses to run it on a float checkpoint.
    quantization_config: Any
    is_trainable = True
    quantized_values = 0

    @property
    def reads_files(self) -> bool:
        return bool(self.quantization_config.version == FILES_VERSION)

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **options: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "packed weights cannot be offloaded: a device_map may have the CPU alone, or GPUs"
            )

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For device_map="auto". One bit stands for the scales."""
        spec = self.quantization_config.tensors.get(param_name, {}).get("spec")
        return (as_spec(spec).bits + 1) / 8 if spec else param.element_size()

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list[Any]:
        """A state dict has the model's own names, so none of its usual conversions applies."""
        if self.reads_files:
            return list(weight_conversions)
        from transformers.core_model_loading import WeightConverter  # Version 4 lacks it.

        converters = []
        for name, record in self.quantization_config.tensors.items():
            if "spec" in record:
                form = Form(str(as_spec(record["spec"])), (), bool(record.get("prepacked")), [])
                keys = [name, *(f"{name}.{part}" for part in ("spec", *form.plane_names))]
                assemble: Any = Assemble(form, LAYER_NAMES.index(record["layer"]), keys)
                patterns = [f"^{re.escape(key)}$" for key in keys]
                converters.append(WeightConverter(patterns, name, [assemble]))
        return converters

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        """A tensor scale must stay in f32, whatever the model is loaded in."""
        is_plane = any(isinstance(step, Assemble) for step in getattr(converter, "operations", ()))
        shape = param.get_shape() if hasattr(param, "get_shape") else param.shape
        if is_plane and not shape:
            return None
        return super().get_new_dtype(converter, param, dtype)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        if self.reads_files:
            pack_loaded(model, self.quantization_config.activations, self.quantized_values)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        prefix = f"{model.base_model_prefix}."
        for saved, record in self.quantization_config.tensors.items():
            # A model may be loaded with another head, or with none.
            names = (saved, prefix + saved, saved.removeprefix(prefix))
            name = next((name for name in names if name in parameters), None)
            if name is None:
                continue
            if "spec" in record and not isinstance(parameters[name], PackedWeight):
                raise ValueError(f"the config has {saved} as packed, but the files lack its codes")
            path, _dot, leaf = name.rpartition(".")
            held = (
                FakeQuantize._restore(record[role]) if role in record else None
                for role in SAVED_ROLES
            )
            layer = LAYER_NAMES.index(record["layer"])
            install(Slot(model.get_submodule(path), leaf, layer), layer, Roles(*held))
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        accept_saved_codes(model)
        return model
