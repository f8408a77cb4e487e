"""Results, files and limits made with none of fpjit's code."""

import json
import os
import resource
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

INDEX = "model.safetensors.index.json"


def mx_round_trip(x, element=ml_dtypes.float4_e2m1fn):
    """OCP MX with its floor rule, along the last axis."""
    largest = float(ml_dtypes.finfo(element).max)
    rows = np.atleast_1d(x).astype(np.float64)
    result = np.empty_like(rows)
    for start in range(0, rows.shape[-1], 32):
        block = rows[..., start : start + 32]
        exponent = np.frexp(np.abs(block).max(axis=-1, keepdims=True))[1] - np.frexp(largest)[1]
        codes = np.clip(np.ldexp(block, -exponent), -largest, largest).astype(element)
        result[..., start : start + 32] = np.ldexp(codes.astype(np.float64), exponent)
    return result.astype(np.float32).reshape(np.shape(x))


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_entries(path, entries):
    """A safetensors file from (dtype, shape, bytes), with no padding or alignment."""
    header, data = {}, b""
    for name, (dtype, shape, contents) in entries.items():
        offsets = [len(data), len(data) + len(contents)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += contents
    write_raw(path, header, data)


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def write_zeros(path, count, side, prefix="w"):
    """Sparse, so that it costs no time or disk."""
    size = 4 * side * side
    header = {
        f"{prefix}{i}": entry("F32", [side, side], [i * size, (i + 1) * size]) for i in range(count)
    }
    write_raw(path, header)
    os.truncate(path, os.path.getsize(path) + count * size)


def shard(tensors, folder="model", index=True):
    """Deals the tensors out to two shards."""
    Path(folder).mkdir()
    homes = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({n: tensors[n] for n in tensors if homes[n] == home}, f"{folder}/{home}")
    if index:
        Path(folder, INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=1))
    return Path(folder)


def limit(kind, amount):
    return lambda: resource.setrlimit(kind, (amount, amount))


def read_raw(path):
    contents = Path(path).read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    return json.loads(contents[8:end]), contents[end:]
