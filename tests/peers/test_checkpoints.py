"""Checkpoints that other tools' own packages make, against the values that those give."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import bitsandbytes as bnb
import gguf
import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.entrypoints.convert import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from mlx.utils import tree_flatten
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fpjit


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    torch.manual_seed(1)
    monkeypatch.chdir(tmp_path)


def weight(*shape, dtype=torch.float32):
    """Rows and columns of very different sizes, so that a misplaced scale shows."""
    sizes = torch.rand(*shape[:-1], 1).add(0.1) * torch.linspace(0.1, 2, shape[-1])
    return (torch.randn(shape) * sizes).to(dtype)


def write(tensors, quantization, name="config.json", key="quantization_config", **more):
    Path("in").mkdir(exist_ok=True)
    save_file({n: x.contiguous().clone() for n, x in tensors.items()}, "in/model.safetensors")
    Path("in", name).write_text(json.dumps({key: quantization, **more} if key else quantization))


def under(module, state):
    return {f"{module}.{name}": x for name, x in state.items()}


def expect(wanted, rtol=0):
    """Also through products, and after a conversion to our own layout."""
    fpjit.convert_checkpoint("in", "own.safetensors")
    for path in ("in", "own.safetensors"):
        found = fpjit.load(path, library="torch")
        assert {name for name, x in found.items() if isinstance(x, fpjit.QTensor)} == {*wanted}
        for name, values in wanted.items():
            decoded = fpjit.dequantize(found[name])
            torch.testing.assert_close(decoded.to(values.dtype), values, rtol=rtol, atol=rtol)
            q = found[name] if values.ndim == 2 else found[name][1]
            rows = fpjit.dequantize(q).double()
            x = torch.randn(3, q.shape[1])
            assert_allclose(fpjit.matmul(x, q.T), x.double() @ rows.T, atol=1e-4 * rows.abs().max())
    return found


# ---- compressed-tensors ----


def scheme_of(name):
    if isinstance(name, str):
        return preset_name_to_scheme(name, ["Linear"])
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**name))


def ranges(w, arguments):
    rows, columns = w.shape
    high, wide = {
        "tensor": w.shape,
        "channel": (1, columns),
        "block": arguments.block_structure,
    }.get(arguments.strategy, (1, arguments.group_size))
    padded = torch.nn.functional.pad(w, (0, -columns % wide, 0, -rows % high))
    blocks = padded.reshape(-1, high, padded.shape[1] // wide, wide)
    ends = blocks.amin((1, 3)), blocks.amax((1, 3))
    return [end.reshape(1) for end in ends] if arguments.strategy == "tensor" else ends


def compress(w, scheme):
    """Returns its stored tensors, and their values."""
    arguments, state = scheme.weights, {"weight": w}
    if arguments.type == "codebook":
        tiles = (len(w) // 8, w.shape[1] // 64)
        parts = (16,) if arguments.sub_block_structure else ()
        state["weight_codebook"] = torch.randn(*tiles, 8).sort().values.to(torch.float8_e4m3fn)
        state["weight_scale"] = torch.randint(124, 129, (*tiles, *parts), dtype=torch.uint8)
    else:
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(w.min(), w.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            *ranges(w, arguments), arguments, state.get("weight_global_scale")
        )
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


def config_of(*schemes, **more):
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes)}
    form = schemes[0].format if len(schemes) == 1 else "mixed-precision"
    config = QuantizationConfig(
        config_groups=groups, format=form, quantization_status="compressed", **more
    )
    return json.loads(config.model_dump_json())


SCHEMES = [
    *("NVFP4", "MXFP4", "MXFP6A16", "MXFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4AFP8"),
    *("W2A16", "W3A16", "W4A16", "W5A16", "W6A16", "W7A16", "W8A16", "W4A16_ASYM"),
    *("LUTB", "LUTB_BLOCK32"),
    {"num_bits": 3, "symmetric": False, "group_size": 32},
    {"num_bits": 8, "symmetric": False, "strategy": "channel"},
    {"num_bits": 4, "symmetric": False, "strategy": "tensor"},
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", SCHEMES, ids=str)
def test_compressed_tensors(name, dtype):
    scheme = scheme_of(name)
    stored, values = compress(weight(136, 256, dtype=dtype), scheme)
    write(under("m.l", stored), config_of(scheme))
    assert expect({"m.l.weight": values}).keys() == {"m.l.weight"}


@pytest.mark.parametrize("name", [s for s in SCHEMES[:-1] if s != "LUTB_BLOCK32"], ids=str)
def test_compressed_tensors_come_back_byte_for_byte(name):
    scheme = scheme_of(name)
    scheme.input_activations = scheme.input_activations if name in ("W8A8", "MXFP8") else None
    stored, values = compress(weight(136, 256, dtype=torch.bfloat16), scheme)
    write(under("m.l", stored), config_of(scheme))
    fpjit.convert_checkpoint("in", "out", layout="compressed-tensors")
    again = fpjit.load("out", library="torch", raw=True)
    assert again.keys() == under("m.l", stored).keys()
    for key, x in under("m.l", stored).items():
        assert (again[key].dtype, again[key].shape) == (x.dtype, x.shape)
        assert torch.equal(again[key].flatten().view(torch.uint8), x.flatten().view(torch.uint8))
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    read = QuantizationConfig.model_validate(config).config_groups["group_0"]
    compressor = BaseCompressor.get_value_from_registry(read.format)
    assert read.format == scheme.format
    assert torch.equal(compressor.decompress(stored, read)["weight"], values)


@pytest.mark.parametrize("bits", [3, 4])
def test_rows_and_zero_points_that_do_not_fill_their_words(bits):
    scheme = scheme_of({"num_bits": bits, "symmetric": bits == 4, "strategy": "channel"})
    stored, values = compress(weight(13, 37), scheme)
    write(under("l", stored), config_of(scheme))
    expect({"l.weight": values})
    fpjit.convert_checkpoint("in", "out", layout="compressed-tensors")
    again = fpjit.load("out", library="torch", raw=True)
    assert all(torch.equal(again[f"l.{name}"], x) for name, x in stored.items())


def test_the_global_scale_divides():
    scheme = scheme_of("NVFP4A16")
    stored, _ = compress(weight(64, 256), scheme)
    write(under("l", stored), config_of(scheme))
    planes = fpjit.load("in", library="torch")["l.weight"].planes
    codes, scales = planes["codes"], planes["scale"].repeat_interleave(16, 1)
    divisor = stored["weight_global_scale"]
    expect({"l.weight": codes * (scales / divisor)})
    assert not torch.equal(scales / divisor, scales * (1 / divisor))


def test_groups_are_chosen_by_name_then_pattern_then_class():
    names = {"NVFP4A16": ["Linear"], "W4A16": [r"re:.*\d+\.(?!v_).*_proj$"], "FP8": ["m.1.q_proj"]}
    schemes = {name: preset_name_to_scheme(name, targets) for name, targets in names.items()}
    tensors, wanted = {"head.weight": weight(8, 128)}, {}
    for module, name in {
        "m.0.v_proj": "NVFP4A16",
        "m.0.q_proj": "W4A16",
        "m.1.q_proj": "FP8",
    }.items():
        stored, wanted[f"{module}.weight"] = compress(weight(8, 128), schemes[name])
        tensors |= under(module, stored)
    write(tensors, config_of(*schemes.values(), ignore=["re:.*head"]))
    expect(wanted)


@pytest.mark.parametrize("name", ["NVFP4A16", "MXFP4", "W4A16_ASYM", "FP8", "FP8_BLOCK", "LUTB"])
def test_a_stack_of_experts_keeps_each_ones_scales(name):
    scheme = scheme_of(name)
    experts = [compress(weight(136, 256) * size, scheme) for size in (1, 7, 0.3)]
    stack = {key: torch.stack([stored[key] for stored, _ in experts]) for key in experts[0][0]}
    write(under("experts.up", stack), config_of(scheme))
    expect({"experts.up.weight": torch.stack([values for _, values in experts])})


# ---- ModelOpt, DeepSeek and gpt-oss ----


@pytest.mark.parametrize("shape", [(24, 96), (3, 24, 96)])
@pytest.mark.parametrize("is_apart", [False, True])
def test_modelopt_nvfp4(shape, is_apart, monkeypatch):
    # Its imports decorate functions that are of no use here.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    parts = []
    for w in weight(*shape).reshape(-1, *shape[-2:]):
        q, scales, second = NVFP4QTensor.quantize(w, 16)
        values = q.dequantize(scale=scales, double_scale=second, block_sizes={-1: 16})
        parts.append((q._quantized_data, scales, second, values))
    codes, scales, second, values = (torch.stack(x).squeeze(0) for x in zip(*parts, strict=True))
    state = {"weight": codes, "weight_scale": scales, "weight_scale_2": second}
    config = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    if is_apart:
        write(under("l", state), config, "hf_quant_config.json", "quantization")
    else:
        write(under("l", state), config | {"quant_method": "modelopt"})
    found = expect({"l.weight": values})
    assert len(shape) == 3 or found["l.weight"].spec == fpjit.Spec("nvfp4")


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
@pytest.mark.parametrize("shape", [(256, 384), (2, 128, 256)])
def test_deepseek_fp8(shape, scale_format):
    config = FP8 | {"scale_fmt": scale_format}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**config))
    name = "l.weight" if len(shape) == 2 else "experts.down_proj"
    state = Fp8Quantize(quantizer).convert({name: [weight(*shape)]})
    write(state, config)
    values = Fp8Dequantize(quantizer)._dequantize_one(
        state[name], state[f"{name}_scale_inv"], torch.float32
    )
    expect({name: values})


def test_deepseek_fp8_has_partial_blocks_at_its_edges():
    """transformers cannot read those, so it gets the weight with zeros around it."""
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**FP8, scale_fmt="float"))
    state = Fp8Quantize(quantizer).convert({"l.weight": [weight(2, 256, 256)]})
    values = Fp8Dequantize(quantizer)._dequantize_one(*state.values())
    write(state | {"l.weight": state["l.weight"][:, :192, :130]}, FP8)
    expect({"l.weight": values[:, :192, :130]})


def test_deepseek_fp4():
    codes = torch.randint(-128, 128, (6, 48), dtype=torch.int8)
    scales = torch.randint(120, 130, (6, 3), dtype=torch.uint8)
    write({"l.weight": codes, "l.scale": scales.view(torch.float8_e8m0fnu)}, FP8)
    expect({"l.weight": Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)})


def test_gpt_oss():
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(118, 130, (3, 10, 2), dtype=torch.uint8)
    state = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    write(state, {"quant_method": "mxfp4"})
    expect({"experts.down_proj": convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)})


# ---- GPTQ and AWQ ----


@pytest.fixture
def auto_round(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", MagicMock(__spec__=MagicMock()))
    from auto_round.export.export_to_awq import utils
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    return SimpleNamespace(awq=utils, v1=qlinear_torch_zp.QuantLinear, v2=qlinear_torch.QuantLinear)


def affine(bits, group, outputs=96, inputs=128):
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = weight(outputs, inputs)
    grid = outputs, inputs // group
    scales = (torch.rand(grid).add(0.5) * 6 / 2**bits).half().float()
    return linear, scales, torch.randint(1, 2**bits, grid).float()


def gptq_layer(kind, bits, group, is_reordered=False):
    layer = kind(bits, group, 128, 96, False, g_idx=True)
    layer.device = "cpu"
    layer.pack(*affine(bits, 128 if group == -1 else group), device="cpu")
    if is_reordered:
        layer.g_idx = layer.g_idx[torch.randperm(128)]
    return layer.state_dict(), layer(torch.eye(128)).T.half()


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("group", "desc_act"), [(32, False), (32, True), (-1, False)])
def test_gptq(auto_round, version, bits, group, desc_act):
    state, values = gptq_layer(getattr(auto_round, version), bits, group, desc_act)
    form = {"v1": "gptq", "v2": "gptq_v2"}[version]
    config = {"bits": bits, "group_size": group, "desc_act": desc_act, "checkpoint_format": form}
    write(under("l", state), config, "quantize_config.json", None)
    found = expect({"l.weight": values})["l.weight"]
    assert desc_act or found.nbytes < 96 * 128 * (bits + 1) / 8


@pytest.mark.parametrize(
    ("version", "config"),
    [
        ("v1", {"quant_method": "gptq", "dynamic": {r"+:.*\.b$": {"bits": 8, "group_size": 64}}}),
        *(
            (version, {"quant_method": "auto-round", "packing_format": form})
            for version, form in (("v1", "auto_round:auto_gptq"), ("v2", "auto_round"))
        ),
    ],
)
def test_a_module_may_have_settings_of_its_own(auto_round, version, config):
    kind = getattr(auto_round, version)
    (a, first), (b, second) = gptq_layer(kind, 4, 32), gptq_layer(kind, 8, 64)
    if "dynamic" not in config:
        config["extra_config"] = {"m.b": {"bits": 8, "group_size": 64}}
    write(under("m.a", a) | under("m.b", b), config | {"bits": 4, "group_size": 32})
    expect({"m.a.weight": first, "m.b.weight": second})


def test_gpt2s_layers_come_back_with_a_row_for_each_input(auto_round):
    state, values = gptq_layer(auto_round.v1, 4, 32)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    write(under("h.0.mlp.c_fc", state), config, model_type="gpt2")
    expect({"h.0.mlp.c_fc.weight": values.T})


def test_awq(auto_round):
    linear, scales, zeros = affine(4, 32, outputs=40)
    kind = auto_round.awq.WQLinear_GEMM
    state = kind.from_linear(
        linear, 4, 32, scales=scales.T, zeros=zeros.T, device="cpu"
    ).state_dict()
    write(
        under("l", state), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    )
    values = auto_round.awq.dequantize_gemm(
        state["qweight"], state["qzeros"], state["scales"], 4, 32
    )
    expect({"l.weight": values.T})

    theirs = AutoAWQConverter(group_size=32).process(under("l", state))
    fpjit.convert_checkpoint("in", "out", layout="compressed-tensors")
    ours = fpjit.load("out", library="torch", raw=True)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


# ---- bitsandbytes and MLX ----


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "storage"),
    [((300, 128), torch.uint8), ((50, 96), torch.bfloat16), ((7, 33), torch.uint8)],
)
def test_bitsandbytes_4_bits(kind, is_nested, shape, storage):
    codes, state = bnb.functional.quantize_4bit(
        weight(*shape), quant_type=kind, compress_statistics=is_nested, quant_storage=storage
    )
    tensors = {"l.weight": codes} | under("l.weight", state.as_dict(packed=True))
    write(tensors, {"quant_method": "bitsandbytes", "load_in_4bit": True})
    found = expect({"l.weight": bnb.functional.dequantize_4bit(codes, state)})
    assert (found["l.weight"].spec == fpjit.Spec("nf4")) == (kind == "nf4" and shape[1] == 128)


def test_llm_int8():
    layer = bnb.nn.Linear8bitLt(96, 40, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight(40, 96)})
    state = layer.to("cpu").state_dict()
    write(under("l", state), {"load_in_8bit": True})
    values = bnb.functional.int8_vectorwise_dequant(state["weight"], state["SCB"])
    assert expect({"l.weight": values}).keys() == {"l.weight"}


@pytest.mark.parametrize(
    ("mode", "bits", "group", "dtype"),
    [
        *(("affine", bits, 32, mx.float32) for bits in (2, 3, 5, 6, 8)),
        *(("affine", 4, 64, dtype) for dtype in (mx.bfloat16, mx.float16)),
        *(("mxfp4", 4, 32, mx.float32), ("nvfp4", 4, 16, mx.float32), ("mxfp8", 8, 32, mx.float32)),
    ],
)
def test_mlx(mode, bits, group, dtype):
    own = {"mode": mode, "bits": bits, "group_size": group}
    model = mlx.nn.Module()
    model.a, model.b = mlx.nn.Linear(128, 24, False), mlx.nn.Linear(128, 24, False)
    model.set_dtype(dtype)
    mlx.nn.quantize(
        model, 128, 8, class_predicate=lambda name, _: own if name == "a" else name == "b"
    )
    tensors, wanted = dict(tree_flatten(model.parameters())), {}
    parts = mx.quantize(mx.array(weight(3, 8, 128).numpy()).astype(dtype), **own)
    tensors |= under("experts", dict(zip(("weight", "scales", "biases"), parts, strict=False)))
    for name in ("a", "b", "experts"):
        codes, *grids = (
            x
            for key in ("weight", "scales", "biases")
            if (x := tensors.get(f"{name}.{key}")) is not None
        )
        grids = [x if x.dtype == mx.uint8 else x.astype(mx.float32) for x in grids]
        settings = {"bits": 8, "group_size": 128} if name == "b" else own
        values = mx.dequantize(codes, *grids, **settings, dtype=mx.float32)
        wanted[f"{name}.weight"] = torch.tensor(np.array(values))
    write({}, {"group_size": 128, "bits": 8, "a": own, "experts": own}, key="quantization")
    mx.save_safetensors("in/model.safetensors", tensors)
    # It may fuse the multiplication with the addition.
    expect(wanted, rtol=5e-7 if mode == "affine" else 0)


# ---- GGUF ----

GGML_TYPES = [
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "tq2_0",
    "mxfp4",
]


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "é", ""])
    writer.add_float32("llama.rope.freq_base", 0.1)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", GGML_TYPES)
def test_gguf_blocks_of_any_bits_decode_and_come_back(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = np.random.default_rng(2).integers(256, size=(3, 7, 5 * gguf.GGML_QUANT_SIZES[kind][1]))
    # To ggml, the scale 255 is a number.
    blocks = (blocks % 200 if name == "mxfp4" else blocks).astype(np.uint8)
    write_gguf("in.gguf", {"w": (blocks, kind), "v": (np.float32([1, 2, 3]), None)})
    found = fpjit.load("in.gguf")
    with np.errstate(invalid="ignore"):
        assert_array_equal(fpjit.dequantize(found["w"]), gguf.quants.dequantize(blocks, kind))
    assert found["w"].spec == fpjit.Spec(name) and found["v"].tolist() == [1, 2, 3]
    fpjit.save("saved.gguf", found, like="in.gguf")
    fpjit.convert_checkpoint("in.gguf", "converted.gguf")
    assert len({Path(f"{own}.gguf").read_bytes() for own in ("in", "saved", "converted")}) == 1


@pytest.mark.parametrize("spec", [*GGML_TYPES, *(f"int{n}:block=32,scale=f16" for n in (4, 5, 8))])
def test_gguf_reads_what_we_quantize(spec):
    w = weight(5, 512).numpy()
    write_gguf("in.gguf", {"w": (w, None)})
    q = fpjit.quantize(w, spec)
    fpjit.save("out.gguf", {"w": q}, like="in.gguf", metadata={"general.name": "ours"})
    reader = gguf.GGUFReader("out.gguf")
    (tensor,) = reader.tensors
    assert_array_equal(gguf.quants.dequantize(tensor.data, tensor.tensor_type), fpjit.dequantize(q))
    assert reader.fields["tokenizer.ggml.tokens"].contents() == ["a", "é", ""]
    assert reader.fields["general.name"].contents() == "ours"
    named = gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name
    assert tensor.tensor_type.name in named


def test_the_parts_of_a_gguf_model_are_one():
    tensors = {f"w{i}": (weight(2, 32).numpy(), None) for i in range(3)}
    write_gguf("m.gguf", tensors, split_max_tensors=2)
    fpjit.convert_checkpoint("m-00002-of-00002.gguf", "one.gguf")
    for path in ("m-00001-of-00002.gguf", "one.gguf"):
        found = fpjit.load(path)
        assert all(np.array_equal(found[name], x) for name, (x, _) in tensors.items())
    assert "split.count" not in gguf.GGUFReader("one.gguf").fields
    Path("m-00001-of-00002.gguf").rename("first.gguf")
    with pytest.raises(ValueError, match="2 of its model's 3 tensors"):
        fpjit.load("first.gguf")


def test_the_types_that_we_cannot_decode_have_ggufs_sizes():
    for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
        if kind.name.lower() in GGML_TYPES or size <= 8 or kind.name == "Q8_1":
            continue
        blocks = np.arange(4 * size, dtype=np.uint8).reshape(2, -1)
        write_gguf("in.gguf", {"w": (blocks, kind)})
        with pytest.raises(ValueError, match=f"it is {kind.name}, which fpjit cannot decode"):
            fpjit.load("in.gguf")
        assert_array_equal(fpjit.load("in.gguf", raw=True)["w"], blocks)
        fpjit.convert_checkpoint("in.gguf", f"{kind.name}.gguf")
        assert Path(f"{kind.name}.gguf").read_bytes() == Path("in.gguf").read_bytes()
