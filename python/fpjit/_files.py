"""The command line's files, through libfpjit-files."""

import importlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_int64, c_void_p, pointer
from typing import Any, Literal, TypeAlias

import numpy as np

from . import _c, _checks, _context
from ._arrays import ArrayLike, as_operand, is_literal, locate
from ._folded import FoldedQTensor
from ._layout import NeedsCopyError, Operand, describe_plane, fold, packed_blueprint
from ._numpy import NUMPY
from ._place import Place, Shape, check_together
from ._qtensor import QTensor, wrap
from ._spec import Spec, SpecLike, as_spec, container_bytes

FilePath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# The types of safetensors whose items are whole bytes, with their names in NumPy and PyTorch.
DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
FILE_DTYPES = {name: stored.encode() for stored, name in DTYPES.items()}


def save(
    path: FilePath,
    tensors: Mapping[str, QTensor | ArrayLike],
    *,
    metadata: Mapping[str, str] | None = None,
    layout: str | None = None,
    like: FilePath | None = None,
    activations: SpecLike = None,
    shard_bytes: int | None = None,
) -> None:
    """Writes QTensors and arrays to a .safetensors or .gguf file, or one array to a .npy file.

    A path that ends in a slash, or that comes with a layout such as "compressed-tensors", is a
    model's folder. It gets the config and the other files of the checkpoint `like`, as a GGUF file
    gets its metadata. `activations` is for that config.

    The output appears only when it is complete. An array whose dtype safetensors lacks, or packs
    below a byte, is stored as a QTensor.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
    described = [describe(name, value) for name, value in tensors.items()]
    entries = (_c.FileEntry * len(described))(*(entry for entry, _, _ in described))
    with saving(metadata, layout, activations, shard_bytes) as options:
        options.stream = stream_of(described)
        options.like = None if like is None else encode_path(like)
        _c.file_save(encode_path(path), entries, len(entries), options)


def convert_checkpoint(
    source: FilePath,
    path: FilePath,
    *,
    layout: str | None = None,
    activations: SpecLike = None,
    shard_bytes: int | None = None,
) -> None:
    """Writes a checkpoint in another layout, one tensor at a time, as `fpjit convert` does.

    No value changes. A tensor that the layout cannot hold is a ValueError.
    """
    with saving(None, layout, activations, shard_bytes) as options:
        _c.file_convert(encode_path(source), encode_path(path), options)


@contextmanager
def saving(
    metadata: Mapping[str, str] | None,
    layout: str | None,
    activations: SpecLike,
    shard_bytes: int | None,
) -> Iterator[_c.SaveOptions]:
    """The library's notes become warnings."""
    notes: list[bytes] = []
    context = _context.current
    if activations is not None and activations != "none":
        activations = str(as_spec(activations))
    yield _c.SaveOptions(
        metadata=encode(metadata or {}),
        layout=None if layout is None else _checks.text(layout, "layout"),
        activations=None if activations is None else str(activations).encode(),
        shard_bytes=0
        if shard_bytes is None
        else _checks.integer(shard_bytes, "shard_bytes", 1, 2**63),
        context=context.address,
        note=_c.Log(lambda _, note: notes.append(note)),
    )
    for note in notes:
        warnings.warn(note.decode(errors="replace"), stacklevel=4)


def check_layout(layout: str, spec: Spec, shape: Shape) -> None:
    """For the weight of a linear layer, or of each expert."""
    _c.layout_check(_checks.text(layout, "layout"), spec._handle, *shape[-2:])


def load(
    path: FilePath,
    *,
    library: Literal["numpy", "torch"] = "numpy",
    device: Any = "cpu",
    raw_spec: SpecLike = None,
    raw: bool = False,
) -> dict[str, Any]:
    """Reads a model's folder, or a .safetensors, .gguf or .npy file, into QTensors and arrays.

    A layer that another tool quantized is one QTensor, under its weight's name. With `raw`, it is
    the arrays that it is stored in.

    raw_spec names the format of a .npy file that does not say, as NumPy saves those of ml_dtypes.
    """
    place = find_place(library, device)
    tensors, unscaled = {}, []
    with opened(path, None if raw_spec is None else as_spec(raw_spec), raw) as (file, info):
        for index in range(info.entry_count):
            entry = _c.FileEntry()
            _c.file_peek(file, index, entry)
            name = entry.name.decode()
            tensors[name] = read_entry(file, index, entry, place)
            if entry.foreign_scales and not raw:
                unscaled.append((name, entry.foreign_scales.decode()))
    if unscaled:
        (name, scales), *others = unscaled
        warnings.warn(
            f"{name!r} holds another tool's codes, and {scales!r} looks like their scales, which "
            "are not applied" + (f"; {len(others)} more like it follow" if others else ""),
            stacklevel=2,
        )
    return tensors


def load_metadata(path: FilePath) -> dict[str, str]:
    """The file's metadata, without the entries that describe its QTensors."""
    with opened(path, None, is_raw=True) as (_, info):
        return dict(json.loads(info.metadata))


def layout_of_checkpoint(path: FilePath) -> str | None:
    with opened(path, None, is_raw=False) as (_, info):
        return info.layout and str(info.layout.decode())


def encode_path(path: FilePath) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError("the path holds a NUL character")
    return encoded


def encode(metadata: Mapping[str, str]) -> bytes:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError("metadata must map str to str")
    return json.dumps(dict(metadata)).encode()


def describe(name: str, value: QTensor | ArrayLike) -> tuple[_c.FileEntry, Place, Any]:
    """The entry, where its memory is, and what keeps that alive."""
    encoded = _checks.text(name, "a tensor's name")
    if isinstance(value, QTensor):
        return describe_operand(encoded, value._operand, value.shape)
    # Here a list of integers stays one, where a cast would read it as f64.
    place, array = locate(np.asarray(value) if is_literal(value) else value, repr(name))
    if isinstance(array, np.ndarray) and array.dtype.kind == "c":
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    elif place.library == "PyTorch":
        array = array.resolve_conj()
    dtype, shape, _, _ = place.geometry(array)
    dtype_name, _ = place.describe_dtype(dtype)
    if dtype_name not in FILE_DTYPES:
        try:
            operand = as_operand(place, array)
            return describe_operand(encoded, operand, operand.shape)
        except TypeError:
            raise TypeError(f"{name!r} is {dtype_name}, which a file cannot hold") from None
    try:
        plane = describe_plane(place, place.geometry(array), is_packed=False)
    except NeedsCopyError:
        return describe(name, place.export(place.compact(array)))
    rows, columns = fold(shape)
    data = place.address(array) - plane.offset if plane.bytes else None
    codes = _c.Plane(
        data, plane.bytes, plane.offset, plane.kind, plane.row_stride, plane.column_stride
    )
    tensor = _c.Tensor(rows=rows, columns=columns, codes=codes, device=place.device)
    return new_entry(encoded, shape, FILE_DTYPES[dtype_name], tensor), place, array


def stream_of(described: list[tuple[_c.FileEntry, Place, Any]]) -> int | None:
    gpus = [place for _, place, _ in described if place.is_gpu]
    if gpus:
        check_together(gpus)
    return gpus[0].stream() if gpus else None


def describe_operand(
    name: bytes, operand: Operand, shape: Shape
) -> tuple[_c.FileEntry, Place, Any]:
    return new_entry(name, shape, None, operand.tensor()), operand.layout.place, operand


def new_entry(name: bytes, shape: Shape, dtype: bytes | None, tensor: _c.Tensor) -> _c.FileEntry:
    sizes = (c_int64 * len(shape))(*shape)
    return _c.FileEntry(
        name=name, rank=len(shape), shape=sizes, dtype=dtype, tensor=pointer(tensor)
    )


def find_place(library: str, device: Any) -> Place:
    if library == "torch":
        return locate(importlib.import_module("torch").empty(0, device=device), "device")[0]
    if library != "numpy":
        raise ValueError(f"library must be 'numpy' or 'torch', not {library!r}")
    if str(device) != "cpu":
        raise ValueError(f"NumPy has no arrays on {device}: pass library='torch'")
    return NUMPY


@contextmanager
def opened(
    path: FilePath, raw_spec: Spec | None, is_raw: bool
) -> Iterator[tuple[c_void_p, _c.FileInfo]]:
    file, info = c_void_p(), _c.FileInfo()
    context, handle = _context.current, raw_spec._handle.address if raw_spec else None
    options = _c.OpenOptions(raw_spec=handle, context=context.address, is_raw=is_raw)
    _c.file_open(encode_path(path), options, file)
    try:
        _c.file_describe(file, info)
        yield file, info
    finally:
        _c.file_close(file)


def read_entry(file: c_void_p, index: int, entry: _c.FileEntry, place: Place) -> Any:
    tensor, shape = entry.tensor.contents, tuple(entry.shape[: entry.rank])
    dtype_name = DTYPES.get(entry.dtype.decode()) if entry.dtype else None
    if dtype_name:
        return read_array(file, tensor.codes, place, shape, dtype_name)
    spec = as_spec(_c.spec_text(tensor.spec).decode())
    if tensor.codes.layout == _c.LAYOUT_STRIDED:
        codes = read_array(
            file, tensor.codes, place, shape, f"uint{8 * container_bytes(spec.bits)}"
        )
        return wrap(as_operand(place, codes, spec))
    roles = tuple(role for role in ("zeros", "tensor_scale") if getattr(tensor, role).bytes)
    matrix = (tensor.rows, tensor.columns)
    is_folded = matrix != fold(shape)
    host = NUMPY if place.is_gpu else place
    blueprint = (spec, matrix if is_folded else shape, roles)
    operand = staged = packed_blueprint(host, *blueprint).allocate()
    _c.file_copy(file, index, staged.tensor())
    if place.is_gpu:
        operand = packed_blueprint(place, *blueprint).allocate()
        for array, source in zip(operand.arrays, staged.arrays, strict=True):
            upload(place, array, source)
    return FoldedQTensor(wrap(operand), shape) if is_folded else wrap(operand)


def read_array(file: c_void_p, plane: _c.Plane, place: Place, shape: Shape, dtype_name: str) -> Any:
    if place is NUMPY and place.find_dtype(dtype_name) is None:
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise ImportError(
                f"NumPy has no {dtype_name}: install ml_dtypes, or pass library='torch'"
            ) from None
    dtype = place.find_dtype(dtype_name)
    if dtype is None:
        raise TypeError(f"this version of {place.library} has no {dtype_name}")
    array = place.empty(shape, dtype)
    copy_plane(file, plane, place, array)
    return array


def copy_plane(file: c_void_p, plane: _c.Plane, place: Place, array: Any) -> None:
    if not plane.bytes:
        return
    if not place.is_gpu:
        _c.file_read(file, plane.data, plane.bytes, place.address(array))
        return
    staged = np.empty(plane.bytes, np.uint8)
    _c.file_read(file, plane.data, plane.bytes, staged.ctypes.data)
    upload(place, array, staged)


def upload(place: Place, array: Any, staged: Any) -> None:
    address, host = place.address(array), NUMPY.device
    _c.memory_copy(place.device, address, host, staged.ctypes.data, staged.nbytes, place.stream())
