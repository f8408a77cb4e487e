"""Small checkpoints in other tools' layouts, with arbitrary codes. The fuzzer starts from them."""

import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

E4M3 = ml_dtypes.float8_e4m3fn
draw = np.random.default_rng(3)


def codes(dtype, *shape):
    size = np.dtype(dtype).itemsize
    return draw.integers(0, 120, (*shape[:-1], size * shape[-1]), np.uint8).view(dtype)


def scales(dtype, *shape):
    return np.asarray(draw.uniform(0.5, 2, shape)).astype(dtype)


def compressed(form, **weights):
    group = {"targets": ["Linear", "re:.*l$"], "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": form, "ignore": ["head"]}
    return {"quantization_config": config | {"config_groups": {"g": group}}}


def method(name, **config):
    return {"quantization_config": {"quant_method": name, **config}}


def layer(**tensors):
    return {f"m.l.{name.replace('__', '.', 1)}": x for name, x in tensors.items()}


NF4_STATE = {"blocksize": 64, "shape": [8, 32], "nested_blocksize": 256, "nested_offset": 0.5}
# Each holds a weight of 8 outputs and 32 or 64 inputs.
CHECKPOINTS = {
    "nvfp4": (
        compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
        layer(
            weight_packed=codes(np.uint8, 8, 16),
            weight_scale=scales(E4M3, 8, 2),
            weight_global_scale=scales(np.float32, 1),
        ),
    ),
    "int4": (
        compressed("pack-quantized", num_bits=4, group_size=16, symmetric=False),
        layer(
            weight_packed=codes(np.int32, 8, 4),
            weight_scale=scales(np.float16, 8, 2),
            weight_zero_point=codes(np.int32, 1, 2),
            weight_shape=np.int64([8, 32]),
        ),
    ),
    "lut-b": (
        compressed("lut-b", type="codebook", num_bits=3, strategy="block", block_structure=[8, 64]),
        layer(
            weight_packed=codes(np.uint8, 1, 1, 192),
            weight_codebook=scales(E4M3, 1, 1, 8),
            weight_scale=np.uint8([[127]]),
        ),
    ),
    "modelopt": (
        method("modelopt", quant_algo="NVFP4"),
        layer(
            weight=codes(np.uint8, 8, 16),
            weight_scale=scales(E4M3, 8, 2),
            weight_scale_2=scales(np.float32),
            input_scale=scales(np.float32),
        ),
    ),
    "fp8": (
        method("fp8", weight_block_size=[5, 20]),
        layer(weight=codes(E4M3, 2, 8, 32), weight_scale_inv=scales(np.float32, 2, 2, 2)),
    ),
    "gpt-oss": (
        method("mxfp4"),
        {
            "experts.up_proj_blocks": codes(np.uint8, 2, 8, 1, 16),
            "experts.up_proj_scales": np.full((2, 8, 1), 126, np.uint8),
        },
    ),
    "gptq": (
        method("gptq", bits=4, group_size=16),
        layer(
            qweight=codes(np.int32, 4, 8),
            qzeros=codes(np.int32, 2, 1),
            scales=scales(np.float16, 2, 8),
            g_idx=np.arange(32, dtype=np.int32) % 2,
        ),
    ),
    "awq": (
        method("awq", bits=4, group_size=16),
        layer(
            qweight=codes(np.int32, 32, 1),
            qzeros=codes(np.int32, 2, 1),
            scales=scales(np.float16, 2, 8),
        ),
    ),
    "bitsandbytes": (
        method("bitsandbytes"),
        layer(
            weight=codes(np.uint8, 128, 1),
            weight__absmax=codes(np.uint8, 4),
            weight__quant_map=np.linspace(-1, 1, 16, dtype=np.float32),
            weight__nested_absmax=scales(np.float32, 1),
            weight__nested_quant_map=np.linspace(-1, 1, 256, dtype=np.float32),
        )
        | {
            "m.l.weight.quant_state.bitsandbytes__nf4": np.frombuffer(
                json.dumps(NF4_STATE).encode(), np.uint8
            )
        },
    ),
    "mlx": (
        {"quantization": {"bits": 4, "group_size": 32}},
        layer(
            weight=codes(np.uint32, 8, 4),
            scales=scales(np.float16, 8, 1),
            biases=scales(np.float16, 8, 1),
        ),
    ),
}


def write_folder(config, tensors, folder="in"):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(tensors, f"{folder}/model.safetensors")


# ---- GGUF ----

F32, F16, Q8_0, Q4_K, IQ2_XXS = 0, 1, 8, 12, 16


def string(text):
    return struct.pack("<Q", len(text)) + text


PAIRS = [
    string(b"general.architecture") + struct.pack("<I", 8) + string(b"llama"),
    string(b"general.file_type") + struct.pack("<II", 4, 1),
    string(b"rate") + struct.pack("<If", 6, 0.25),
    string(b"tokens") + struct.pack("<IIQ", 9, 8, 2) + string("é".encode()) + string(b"\xff"),
]
# By name: the type, the shape, and the data.
GGUF_TENSORS = {
    "a": (F32, (2,), np.float32([1, 2]).tobytes()),
    "b": (Q8_0, (1, 32), np.float16(0.5).tobytes() + bytes(range(32))),
    "c": (Q4_K, (1, 256), bytes(range(144))),
    "d": (IQ2_XXS, (1, 256), bytes(66)),
}


def gguf_bytes(tensors, pairs=PAIRS, version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(pairs)) + b"".join(pairs)
    data = b""
    for name, (kind, shape, contents) in tensors.items():
        sizes = struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        header += string(name.encode()) + sizes + struct.pack("<IQ", kind, len(data))
        data += contents + bytes(-len(contents) % 32)
    return header + bytes(-len(header) % 32) + data
