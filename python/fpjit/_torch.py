"""PyTorch's tensors. Nothing here runs before the caller has imported torch."""

import importlib
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _c
from ._place import ALIGNMENT, Geometry, Place, Shape

BITS_DTYPES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


class Torch(Place):
    library = "PyTorch"

    def __init__(self, kind: str, index: int) -> None:
        super().__init__(_c.CUDA if kind == "cuda" else _c.CPU, index)
        self.torch: Any = importlib.import_module("torch")
        self.torch_device = self.torch.device(self.device_name)

    def find_dtype(self, name: str) -> Any:
        return getattr(self.torch, name, None)

    def describe_dtype(self, dtype: Any) -> tuple[str, int]:
        return str(dtype).removeprefix("torch."), dtype.itemsize

    def geometry(self, array: Any) -> Geometry:
        size = array.element_size()
        strides = tuple([size * stride for stride in array.stride()])
        return array.dtype, tuple(array.shape), strides, self.is_gpu * array.data_ptr() % ALIGNMENT

    def address(self, array: Any) -> int:
        # A QTensor's storage may be freed later. C sees a null pointer, unless an offset hides it.
        if array.storage_offset():
            check_memory(array)
        return int(array.data_ptr())

    def read_only(self, copy: Any) -> Any:
        from ._torch_copies import read_only_tensor

        return read_only_tensor(copy)

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return self.torch.empty(shape, dtype=dtype, device=self.torch_device)

    def assign(self, target: Any, source: Any) -> None:
        # As integers, because PyTorch cannot copy all of its narrow dtypes.
        bits = self.find_dtype(BITS_DTYPES[source.element_size()])
        target.detach().view(bits).copy_(source.detach().view(bits))

    def view(self, array: Any, dtype: Any, shape: Shape) -> Any:
        return array.detach().view(dtype).view(shape)

    def transpose(self, matrix: Any) -> Any:
        return matrix.T

    def upload(self, array: NDArray[Any]) -> Any:
        return self.torch.tensor(array, device=self.torch_device)

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.detach().cpu().numpy())

    def claim(self, array: Any) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ValueError("out requires grad: write to it under torch.no_grad()")
        # So that autograd notices if it had saved the old contents.
        self.torch.autograd.graph.increment_version(array)

    def is_capturing(self) -> bool:
        return self.is_gpu and bool(self.torch.cuda.is_current_stream_capturing())

    def stream(self) -> int | None:
        if not self.is_gpu:
            return None
        return int(self.torch.cuda.current_stream(self.torch_device).cuda_stream)


@cache
def torch_place(kind: str, index: int) -> Torch:
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"fpjit runs on cpu and cuda, but the tensor is on {kind}")
    place = Torch(kind, index)
    if place.is_gpu and place.torch.version.hip:
        raise ValueError("fpjit runs on NVIDIA's GPUs, but this PyTorch is built for ROCm")
    return place


def check_memory(tensor: Any) -> None:
    """DTensors, fake and batched tensors and those whose storage was freed only have a shape."""
    if not tensor.numel():
        return
    needed = tensor.storage_offset() + tensor.numel()
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        needed = tensor.storage_offset() + 1 + sum((n - 1) * stride for n, stride in steps)
    try:
        storage = tensor.untyped_storage()
        has_memory = storage.nbytes() >= needed * tensor.element_size() and storage.data_ptr()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own to read: it stands for other "
            "tensors, as a DTensor does for its to_local() and a PackedWeight for its "
            "to_qtensor(), or its storage was freed"
        )


def locate_tensor(tensor: Any) -> tuple[Place, Any]:
    device = tensor.device
    place = torch_place(device.type, (device.index or 0) if device.type == "cuda" else 0)
    if tensor.layout is not place.torch.strided or tensor.is_nested:
        raise TypeError("sparse and nested tensors are not supported: make it dense first")
    if tensor.is_neg():
        raise ValueError("the tensor is negated lazily: call resolve_neg() on it first")
    check_memory(tensor)
    return place, tensor
