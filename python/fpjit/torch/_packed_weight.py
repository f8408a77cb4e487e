"""A parameter that holds only codes. They are prepacked in memory, and plain wherever saved."""

import copyreg
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._classify import LINEAR
from .._place import Shape
from .._qtensor import QTensor
from .._spec import Spec, as_spec
from .._torch_copies import read_only_tensor
from ._arguments import FLOATS, refuse_export
from ._codes import Codes, Form, blank_planes, of_planes, parse_form, planes_of, spec_of
from ._orientation import as_stored
from ._packed_ops import packed_values

aten = torch.ops.aten


def refuse_write(*_: Any) -> NoReturn:
    raise ValueError(
        "a packed weight cannot be written, since it holds only codes: change the float model, "
        "as by merging its adapters, and pack that"
    )


def refuse_change(weight: Tensor, values: Tensor) -> None:
    """DistributedDataParallel and tie_weights write a parameter's own values back to it."""
    if (values.dtype, values.device) != (weight.dtype, weight.device) or not weight.equal(values):
        refuse_write()


class PackedWeight(Tensor):
    """It has the shape and dtype of the weight that it replaces, and reads as its values.

    Layers whose weights are tied share one.
    """

    _data: Tensor
    _form: str
    _layer: int
    _is_param = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        data: Tensor | None = None,
        form: str = "",
        layer: int = LINEAR,
        shape: Shape = (),
        dtype: torch.dtype = torch.float32,
    ) -> "PackedWeight":
        device = torch.device("cpu") if data is None else data.device
        with torch.inference_mode(False):
            made = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        vars(made).update(_data=data, _form=form, _layer=layer)
        return made

    def __init__(self, *_: Any) -> None:
        """Tensor's own would refuse the arguments."""

    @staticmethod
    def _of(
        form: Form, planes: dict[str, Tensor], layer: int, shape: Shape, dtype: torch.dtype
    ) -> "PackedWeight":
        codes = Codes.of(form, planes)
        return PackedWeight(codes.data, codes.form.text(), layer, shape, dtype)

    @staticmethod
    def _blank(form: Form, device: Any, *facts: Any) -> "PackedWeight":
        return PackedWeight._of(form, blank_planes(form, device), *facts)

    @staticmethod
    def _of_matrix(q: QTensor, dtype: torch.dtype) -> "PackedWeight":
        form = Form(spec_of(q), q.shape, True, [])
        return PackedWeight._of(form, planes_of(q), LINEAR, q.shape, dtype)

    @property
    def spec(self) -> Spec:
        """With a row for each output."""
        return as_spec(self._codes.form.spec)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of the memory that it holds."""
        return self._data.nbytes

    def to_qtensor(self) -> QTensor:
        """A copy of the plain codes and scales, with a row for each output."""
        form = self._codes.form
        return of_planes(form.spec, form.shape, self._codes.planes())

    def dequantize(self) -> Tensor:
        """Its values, in a new tensor of its shape and dtype."""
        return decoded(self).contiguous()

    @property
    def _codes(self) -> Codes:
        return Codes(self._data, parse_form(self._form))

    def _become(self, other: "PackedWeight") -> None:
        """In place, so that ties hold."""
        if (other.device, other.shape, other.dtype) == (self.device, self.shape, self.dtype):
            vars(self).update(vars(other))
        else:
            torch.utils.swap_tensors(self, other)  # type: ignore[no-untyped-call]

    def _moved(self, device: Any, dtype: torch.dtype) -> "PackedWeight":
        """Each device has an order of its own."""
        device = self.device if device is None else torch.empty(0, device=device).device
        if device == self.device:
            return PackedWeight(self._data, self._form, self._layer, self.shape, dtype)
        planes = {name: plane.to(device) for name, plane in self._codes.planes().items()}
        return PackedWeight._of(self._codes.form, planes, self._layer, self.shape, dtype)

    data = property(Tensor.detach, refuse_change)
    __setitem__ = refuse_write

    def share_memory_(self) -> "PackedWeight":
        self._data.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({self.spec.name!r}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        with torch.inference_mode(False):
            return PackedWeight(self._data.clone(), self._form, self._layer, self.shape, self.dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        form = self._codes.form
        state = {"_spec": form.spec, "shape": form.shape, "_planes": self._codes.planes()}
        state["stands_for"] = form.is_prepacked, self._layer, tuple(self.shape), self.dtype
        return copyreg.__newobj__, (PackedWeight,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1 has only the matrix of a linear layer.
        is_prepacked, *facts = state.get("stands_for", (True, LINEAR, state["shape"], self.dtype))
        form = Form(state["_spec"], state["shape"], is_prepacked, [])
        self._become(PackedWeight._of(form, state["_planes"], *facts))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_data"], (self._form, self._layer, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, facts: Any, shape: Any, strides: Any) -> "PackedWeight":
        form, layer, dtype = facts
        return PackedWeight(inner["_data"], form, layer, shape, dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket is aten.to:  # It gets here whole in inference mode.
            return func.decompose(*args, **kwargs)
        kept = still_packed(func, args[0], kwargs) if args and isinstance(args[0], cls) else None
        if kept is not None:
            return kept
        if func is aten.copy_.default and isinstance(args[0], cls):
            refuse_change(*args[:2])
            return args[0]
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(argument.name)
                tree_map_only(cls, refuse_write, given)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        found = func(*args, **kwargs)
        return tree_map_only(Tensor, guarded, found) if func.is_view else found


def guarded(view: Tensor) -> Tensor:
    """A write to a view of decoded values would be lost."""
    return read_only_tensor(view) if type(view) is Tensor else view


def still_packed(func: Any, weight: PackedWeight, options: dict[str, Any]) -> PackedWeight | None:
    """The result of an op that only moves or copies a weight, as a module's own methods do."""
    device, dtype = options.get("device"), options.get("dtype") or weight.dtype
    if dtype not in FLOATS:
        return None
    if func in (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default):
        return weight._moved(device, dtype)  # Nothing writes to the buffer, so copies share it.
    if func is aten.empty_like.default:
        facts = weight._layer, weight.shape, dtype
        return PackedWeight._blank(weight._codes.form, device or weight.device, *facts)
    return None


def decoded(weight: PackedWeight) -> Tensor:
    refuse_export("prepacked weights")
    rows = packed_values(weight._data, weight._form, weight.dtype)
    return as_stored(rows, weight._layer, weight.shape)
