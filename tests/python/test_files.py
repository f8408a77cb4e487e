"""fpjit.save and fpjit.load, with the command line and the safetensors library as witnesses."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from helpers import assert_same_tensor, run_python
from numpy.testing import assert_array_equal

import fpjit

PATH = "t.safetensors"
SPECS = [
    "mxfp4",
    "bf16",
    "e3m1:bias=5",
    "e7m12",
    "int8",
    "nf4",
    "nvfp4:rotate=4",
    "int3:block=3x5,rule=minmax",
    "uint12:block=row,rule=minmax,scale=f16",
]
DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"),
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"),
]


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*words):
    subprocess.run([fpjit._c.DIRECTORY / "fpjit", *words], check=True, capture_output=True)


def round_trip(value, **options):
    fpjit.save(PATH, {"x": value})
    return fpjit.load(PATH, **options)["x"]


@pytest.mark.parametrize("spec", SPECS)
def test_the_bytes_are_those_of_the_command_line(normal, spec):
    arrays = {"w": normal(2, 7, 44), "ids": np.arange(3), "none": normal(0, 4)}
    metadata = {"note": 'é\0 "quoted"'}
    fpjit.save("in.safetensors", arrays, metadata=metadata)
    command("quantize", "in.safetensors", "theirs.safetensors", "--to", spec, "--also", "*")
    tensors = arrays | {name: fpjit.quantize(arrays[name], spec) for name in ("w", "none")}
    fpjit.save(PATH, tensors, metadata=metadata)
    assert Path(PATH).read_bytes() == Path("theirs.safetensors").read_bytes()

    loaded = fpjit.load("theirs.safetensors")
    assert list(loaded) == list(arrays)
    assert_same_tensor(loaded["w"], tensors["w"])
    assert (loaded["none"].shape, fpjit.load_metadata(PATH)) == ((0, 4), metadata)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_convolution_comes_back_with_its_shape(normal, library):
    w = normal(8, 16, 3, 3)
    fpjit.save("in.safetensors", {"conv.weight": w, "conv.bias": normal(8)})
    command("quantize", "in.safetensors", "q.safetensors", "--to", "mxfp8")
    tensors, matrix = (
        fpjit.load("q.safetensors", library=library),
        fpjit.quantize(w.reshape(8, -1), "mxfp8"),
    )
    values = fpjit.dequantize(matrix).reshape(w.shape)
    for q in (tensors["conv.weight"], pickle.loads(pickle.dumps(tensors["conv.weight"]))):
        assert (q.shape, q.nbytes) == (w.shape, matrix.nbytes)
        assert_same_tensor(q.matrix, matrix)
        assert_array_equal(q.scale_codes, matrix.scale_codes)
        assert_array_equal(fpjit.dequantize(q), values)
        assert_array_equal(q.unpack(), matrix.unpack().reshape(w.shape))
        assert q.to_numpy().shape == q.to_torch().shape == w.shape
        assert_array_equal(q @ np.eye(3, dtype=np.float32), values)
    with pytest.raises(ValueError, match="matrix.T"):
        _ = q.mT
    with pytest.raises(TypeError, match="write to its .matrix"):
        fpjit.quantize(w, "mxfp8", out=q)
    fpjit.save(PATH, tensors)
    assert Path(PATH).read_bytes() == Path("q.safetensors").read_bytes()


CUT_SHORT = """
import os, numpy as np, fpjit
from fpjit import _c
fpjit.save("t.safetensors", {"w": np.ones((512, 512), np.float32)})
def cutting(call):
    return lambda *arguments: (os.truncate("t.safetensors", 4096), call(*arguments))[1]
_c.file_peek, _c.sweep_run = cutting(_c.file_peek), cutting(_c.sweep_run)
try:
    %s
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("call", ["load('t.safetensors')", "sweep('t.safetensors', 'mxfp4')"])
def test_a_file_that_is_cut_short_in_use_is_an_exception(call):
    assert "cut short while it was in use" in run_python(CUT_SHORT % f"fpjit.{call}")


def test_a_link_is_replaced_and_its_target_is_not():
    Path("blob").write_text("shared")
    Path(PATH).symlink_to("blob")
    assert round_trip(np.float32([1])) == 1
    assert Path("blob").read_text() == "shared" and not Path(PATH).is_symlink()


@pytest.mark.parametrize("spec", SPECS)
def test_a_transposed_qtensor_round_trips(normal, spec):
    q = fpjit.quantize(normal(11, 36), spec).T
    assert_same_tensor(round_trip(q), q)


def test_supplied_planes_are_kept_and_the_command_line_applies_them(normal):
    scales = np.float32([[0.5, 9, 0.25]] * 3)[:, ::2]
    spec = "int4:block=4,scale=f16"
    q = fpjit.quantize(normal(3, 8), spec, scales=scales, zeros=-2, tensor_scale=0.75)
    assert_same_tensor(round_trip(q), q)
    command("dequantize", PATH, "out.npy")
    assert_array_equal(np.load("out.npy"), fpjit.dequantize(q))

    spec += ",zeros=supplied,tensor_scale=yes"
    Path("p.fpir").write_text(f"type t = {spec}\n%x = input t\n%y = cast %x to f32\noutput %y\n")
    command("run", "p.fpir", f"x={PATH}", "y=run.npy")
    assert_array_equal(np.load("run.npy"), fpjit.dequantize(q))

    q = fpjit.QTensor(q.spec, q.shape, q.codes[::-1], scales=scales)
    assert_same_tensor(round_trip(q), q)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_of_any_layout_are_ordinary_tensors(normal, dtype):
    x = np.abs(20 * normal(3, 4, 10)).astype(dtype)
    arrays = {"all": x, "moved": x.T, "steps": x[::-1, 1, ::3], "one": x[0, 0, 0], "none": x[:, :0]}
    fpjit.save(PATH, arrays)
    witness, as_torch = safetensors.torch.load_file(PATH), fpjit.load(PATH, library="torch")
    for name, loaded in fpjit.load(PATH).items():
        assert_array_equal(loaded, arrays[name], strict=True)
        assert witness[name].tolist() == as_torch[name].tolist() == arrays[name].tolist()
        assert witness[name].dtype == as_torch[name].dtype == getattr(torch, dtype)


@pytest.mark.parametrize("dtype", [">f4", ">i8", ">c8"])
def test_big_endian_arrays(normal, dtype):
    x = (9 * normal(3, 2)).astype(dtype)
    assert round_trip(x).tolist() == x.tolist()


def test_lists_keep_their_kind_of_number():
    assert_array_equal(round_trip([2**60 + 1]), np.int64([2**60 + 1]), strict=True)


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e3m2fn", "float8_e3m4", "int4"])
def test_narrow_arrays_come_back_as_qtensors(normal, dtype):
    x = (3 * normal(3, 5)).astype(getattr(ml_dtypes, dtype))
    assert_array_equal(round_trip(x).to_numpy(), x, strict=True)


def test_pytorch_in_and_out(normal):
    x = torch.from_numpy(normal(6, 32)).bfloat16().requires_grad_()
    assert torch.equal(round_trip(x.T, library="torch"), x.T)
    q = fpjit.quantize(x, "nvfp4")
    loaded = round_trip(q, library="torch")
    assert isinstance(loaded.codes, torch.Tensor)
    assert_same_tensor(loaded, q)
    assert round_trip(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]


def test_what_is_loaded_is_the_callers_own(normal):
    x = normal(5)
    loaded = round_trip(x)
    Path(PATH).write_bytes(b"")
    loaded += 1
    assert_array_equal(loaded, x + 1)


def test_npy_files(normal):
    x = normal(3, 4)
    fpjit.save("x.npy", {"any name": x.T})
    assert_array_equal(np.load("x.npy"), x.T, strict=True)
    np.save("x.npy", np.asfortranarray(x.astype(">f8")))
    assert_array_equal(fpjit.load(Path("x.npy"))["array"], x)

    narrow = x.astype(ml_dtypes.float4_e2m1fn)
    np.save("x.npy", narrow)
    with pytest.raises(ValueError, match="Name the format"):
        fpjit.load("x.npy")
    assert_array_equal(fpjit.load("x.npy", raw_spec=narrow.dtype)["array"].to_numpy(), narrow)
    with pytest.raises(ValueError, match="one ordinary tensor"):
        fpjit.save("x.npy", {"x": fpjit.quantize(x, "mxfp4")})


def test_another_tools_codes_come_with_a_warning():
    codes = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"w": codes, "w_scale": torch.ones(1)}, PATH)
    with pytest.warns(UserWarning, match="'w_scale' looks like their scales"):
        assert fpjit.dequantize(fpjit.load(PATH)["w"]).tolist() == [[0.5, 1, 6, -6]]


def test_many_of_another_tools_codes_get_one_warning():
    codes = {f"{i}.w": np.ones(1, ml_dtypes.float8_e4m3fn) for i in range(3)}
    fpjit.save(PATH, codes | {f"{name}_scale": np.ones(1) for name in codes})
    with pytest.warns(UserWarning, match="'0.w_scale' looks like .* 2 more like it") as heard:
        fpjit.load(PATH)
    assert len(heard) == 1


def test_a_header_is_written_up_to_the_limit_of_its_readers():
    fpjit.save(PATH, {"old": [1]}, metadata={"note": ""})
    with open(PATH, "rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little")).rstrip()
    longest = "x" * (10**8 - len(header))
    fpjit.save(PATH, {"old": [1]}, metadata={"note": longest})
    with pytest.raises(ValueError, match="the limit is 100 MB"):
        fpjit.save(PATH, {"new": [1]}, metadata={"note": longest + "x"})
    assert list(fpjit.load(PATH)) == list(safetensors.numpy.load_file(PATH)) == ["old"]
    Path(PATH).unlink()


def test_bf16_in_numpy_says_what_to_install(normal, monkeypatch):
    fpjit.save(PATH, {"x": normal(2).astype(ml_dtypes.bfloat16)})
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ImportError, match="install ml_dtypes"):
        fpjit.load(PATH)


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "saying"),
    [
        (np.ones(2), None, TypeError, "must map names"),
        ({1: [1]}, None, TypeError, "must be a str"),
        ({"a\0b": [1]}, None, ValueError, "NUL"),
        ({"__metadata__": [1]}, None, ValueError, "keeps that name"),
        ({"x": np.array(["a"])}, None, TypeError, "'x' is str32"),
        ({"x": np.ones(1, np.complex128)}, None, TypeError, "'x' is complex128"),
        ({}, {"epoch": 3}, TypeError, "str to str"),
        ({}, {"fpjit.tensors": "{}"}, ValueError, "kept for the file format"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tensors, metadata, error, saying):
    fpjit.save(PATH, {"old": [1]})
    with pytest.raises(error, match=saying):
        fpjit.save(PATH, tensors, metadata=metadata)
    assert list(safetensors.numpy.load_file(PATH)) == ["old"]
    assert list(Path().iterdir()) == [Path(PATH)]


def test_bad_files_and_options(normal):
    with pytest.raises(FileNotFoundError, match=PATH):
        fpjit.load(PATH)
    with pytest.raises(FileNotFoundError):
        fpjit.save("missing/t.safetensors", {})
    fpjit.save(PATH, {"x": normal(9)})
    with pytest.raises(ValueError, match="'numpy' or 'torch'"):
        fpjit.load(PATH, library="jax")
    with pytest.raises(ValueError, match="library='torch'"):
        fpjit.load(PATH, device="cuda")
    Path(PATH).write_bytes(Path(PATH).read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        fpjit.load(PATH)


def test_threads_that_save_to_one_path_leave_one_whole_file():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: fpjit.save(PATH, {"x": np.full(1000, n)}), range(16)))
    assert len(set(fpjit.load(PATH)["x"])) == 1
    assert list(Path().iterdir()) == [Path(PATH)]
