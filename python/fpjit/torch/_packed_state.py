"""A packed weight in a state_dict: its spec as text, and its plain planes under QTensor's names."""

from typing import Any

from torch import Tensor

from .._classify import LINEAR, is_convolution, is_turned
from .._folded import FoldedQTensor
from .._graph import transposed_spec
from .._layout import fold
from .._pieces import concatenate
from .._qtensor import QTensor
from .._spec import as_spec
from .._torch_copies import read_only_tensor
from ._arguments import tensor_text, text_tensor
from ._codes import Form, device_of, planes_of, reshaped, spec_of
from ._packed_weight import PackedWeight


def export_codes(weight: PackedWeight, key: str) -> dict[str, Tensor]:
    codes = weight._codes
    parts = {"spec": text_tensor(codes.form.spec), **codes.planes()}
    return {f"{key}.{name}": read_only_tensor(part) for name, part in parts.items()}


def import_codes(weight: PackedWeight, state: dict[str, Any], key: str) -> list[str]:
    """Takes the weight's entries out of the state, and returns the keys that are missing."""
    form = weight._codes.form
    keys = {name: f"{key}.{name}" for name in ("spec", *form.plane_names)}
    if isinstance(state.get(key), QTensor):
        saved = state.pop(key)
        check_shape(weight, saved)
        check_spec(weight, spec_of(saved), saved_is_turned=is_turned(weight._layer))
        q, layer = codes_by_outputs(saved, weight._layer)
        adopt(weight, Form(spec_of(q), q.shape, form.is_prepacked, []), planes_of(q), layer)
        return []
    parts = {name: state.pop(full) for name, full in keys.items() if full in state}
    spec = str(as_spec(tensor_text(parts["spec"]))) if "spec" in parts else None
    if spec:
        check_spec(weight, spec, saved_is_turned=False)
    if spec and len(parts) == len(keys):
        planes = {name: parts[name] for name in form.plane_names}
        adopt(weight, form._replace(spec=spec), planes, weight._layer)
    elif parts:
        absent = ", ".join(name for name in keys if name not in parts)
        raise ValueError(f"its codes come only whole, but these lack {absent}")
    return [] if parts else list(keys.values())


def check_shape(weight: PackedWeight, saved: QTensor) -> None:
    if saved.shape != weight.shape:
        raise ValueError(
            f"the saved codes have the shape {saved.shape}, but it needs {tuple(weight.shape)}"
        )


def check_spec(weight: PackedWeight, saved: str, saved_is_turned: bool) -> None:
    """A transposed layer takes blocks along either axis: a file's spec lies as it is stored."""
    own = transposed_spec(weight.spec) if saved_is_turned else weight.spec
    if as_spec(saved) not in (own, transposed_spec(own) if is_turned(weight._layer) else own):
        raise ValueError(
            f"the saved codes are {as_spec(saved).name}, but this layer's are {own.name}: "
            "pack the model with the file's specs"
        )


def codes_by_outputs(saved: QTensor, layer: int) -> tuple[QTensor, int]:
    """The same codes with a row for each output, and the layer that they are then laid for."""
    spec = saved.spec
    if isinstance(saved, FoldedQTensor):
        saved = saved.matrix
    elif is_convolution(layer) and fold(saved.shape)[0] == saved.shape[0]:
        saved = reshaped(saved, fold(saved.shape))
    elif is_convolution(layer):
        # Blocks along a kernel's last axis, as in a file of version 1, must stay there.
        if spec._has_blocks or spec._info.rotate_rows * spec._info.rotate_columns > 1:
            return saved, LINEAR
        saved = QTensor.from_array(saved.unpack().reshape(saved.shape[0], -1), spec)
    if not is_turned(layer):
        return saved, layer
    *stack, inputs, outputs = saved.shape
    turned = concatenate([matrix.T for matrix in matrices_of(saved)])
    return reshaped(turned, (*stack, outputs, inputs)), layer


def matrices_of(q: QTensor) -> list[QTensor]:
    return [q] if q.ndim == 2 else [m for i in range(q.shape[0]) for m in matrices_of(q[i])]


def adopt(weight: PackedWeight, form: Form, planes: dict[str, Tensor], layer: int) -> None:
    """A weight on the meta device goes where its codes are."""
    device = device_of(planes) if weight.is_meta else weight.device
    planes = {name: plane.as_subclass(Tensor).to(device) for name, plane in planes.items()}
    weight._become(PackedWeight._of(form, planes, layer, weight.shape, weight.dtype))
