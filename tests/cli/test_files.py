"""quantize and dequantize."""

import json
import os
import resource
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracles import entry, limit, mx_round_trip, read_raw, write_entries, write_raw, write_zeros
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

QUANTIZE = ("quantize", "in.safetensors", "q.safetensors", "--to", "mxfp4")
QUANTIZE_NPY = ("quantize", "in.npy", "q.safetensors", "--to", "mxfp4")


def decoded(fpjit, path="q.safetensors"):
    fpjit("dequantize", path, "out.safetensors")
    return load_file("out.safetensors")


def test_a_checkpoint_round_trips(fpjit, normal):
    floats = {
        "weight": normal(70, 100),
        "weight.scales": normal(3),
        "stack": normal(4, 3, 5).astype(np.float16),
        "wide": normal(33).astype(np.float64),
        "scalar": normal(),
        "empty": normal(0),
        "no columns": normal(3, 0),
    }
    others = {"ids": np.arange(5), "mask": np.array([True, False]), "bytes": np.int8([-3])}
    save_file(floats | others, "in.safetensors", metadata={"format": "pt", "note": 'é "quoted"'})
    report = fpjit.json(*QUANTIZE, "--also", "*")

    with safe_open("q.safetensors", "np") as file:
        metadata = file.metadata()
        record = json.loads(metadata["fpjit.tensors"])["weight"]
        assert (record["spec"], record["shape"]) == ("e2m1:block=32,scale=e8m0", [70, 100])
        assert (metadata["fpjit.version"], metadata["note"]) == ("2", 'é "quoted"')
        assert file.get_tensor("weight").shape == (0,)
        assert file.get_tensor(record["codes"]).shape == (70, 50)
        assert file.get_tensor(record["scales"]).shape == (70, 4)

    result = decoded(fpjit)
    assert result.keys() == (floats | others).keys()
    for name, x in floats.items():
        assert_array_equal(result[name], mx_round_trip(x), strict=True)
    for name, x in others.items():
        assert_array_equal(result[name], x, strict=True)
    assert read_raw("out.safetensors")[0]["__metadata__"] == {"format": "pt", "note": 'é "quoted"'}

    x = floats["weight"].astype(np.float64)
    noise = x - result["weight"]
    row = next(t for t in report["tensors"] if t["name"] == "weight")
    assert row["sqnr_db"] == pytest.approx(10 * np.log10((x**2).sum() / (noise**2).sum()))
    assert row["largest_error"] == np.abs(noise).max()
    assert row["bits_per_value"] == pytest.approx(8 * 54 / 100)


@pytest.mark.parametrize(
    "spec",
    [
        "int3:block=7x5,scale=e4m3",
        "e4m3:block=col",
        "e2m2:block=tensor",
        "int6:block=33",
        "int5:block=7x5,rule=minmax",
        "uint12:block=col,rule=minmax",
        "nvfp4",
        "nf4",
    ],
)
@pytest.mark.parametrize("shape", [(300, 700), (2, 150_001)])
def test_the_printed_error_is_the_real_one(fpjit, normal, spec, shape):
    x = normal(*shape)
    np.save("in.npy", x)
    total = fpjit.json("quantize", "in.npy", "q.safetensors", "--to", spec)["total"]
    noise = x.astype(np.float64) - decoded(fpjit)["array"]
    assert total["rms_error"] == pytest.approx(np.sqrt((noise**2).mean()), rel=1e-12)


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [
        ("f32", "int4:block=24,rotate=64", (2, 64 * 2001)),
        ("f32", "e4m3:block=tensor,rotate=128", (700, 384)),
        ("f32", "int4:block=3x32,rotate=16x1", (16 * 7, 20_000)),
        ("int6:block=5x33,rule=minmax,rotate=8x1", "nvfp4:rotate=32", (80, 32 * 300)),
    ],
)
def test_the_error_is_measured_on_whole_rotated_runs(fpjit, normal, first, second, shape):
    np.save("in.npy", normal(*shape))
    fpjit("quantize", "in.npy", "first.safetensors", "--to", first)
    total = fpjit.json("quantize", "first.safetensors", "q.safetensors", "--to", second)["total"]
    x = decoded(fpjit, "first.safetensors")["array"].astype(np.float64)
    noise = x - decoded(fpjit)["array"]
    assert total["rms_error"] == pytest.approx(np.sqrt((noise**2).mean()), rel=1e-12)
    assert total["rms_error"] < 0.2


def test_a_tensor_that_cannot_be_rotated_is_named(fpjit, normal):
    save_file({"weight": normal(4, 32), "bias": normal(4)}, "in.safetensors")
    words = (*QUANTIZE[:-1], "mxfp4:rotate=32", "--also", "*")
    fpjit.fails(*words, saying="tensor 'bias': the spec rotates runs of 32")
    fpjit(*words, "--keep", "bias")


def stored(name):
    """The record of a quantized tensor, and the tensors that it names."""
    with safe_open("q.safetensors", "np") as file:
        record = json.loads(file.metadata()["fpjit.tensors"])[name]
        parts = record.keys() - {"spec", "shape"}
        return {p: file.get_tensor(record[p]) for p in parts}


@pytest.mark.parametrize("integer", ["int8", "uint8"])
def test_zero_points_are_tensors_of_the_file(fpjit, normal, integer):
    save_file({"w": normal(3, 64) + 1, "w.zeros": np.arange(2), "none": normal(0, 4)}, QUANTIZE[1])
    report = fpjit.json(*QUANTIZE[:-1], f"{integer}:block=32,rule=minmax")
    assert report["total"]["bits_per_value"] == 8 + 40 / 32
    w = stored("w")
    assert (w["zeros"].dtype, w["zeros"].shape) == (integer, (3, 2))
    steps = w["codes"].view(integer).astype(np.float32) - w["zeros"].repeat(32, axis=1)
    result = decoded(fpjit)
    assert_array_equal(result["w"], steps * w["scales"].view(np.float32).repeat(32, axis=1))
    assert (result["w.zeros"].tolist(), result["none"].shape) == ([0, 1], (0, 4))


def test_the_tensor_scale_is_a_tensor_of_the_file(fpjit, normal):
    x = normal(2, 32)
    save_file({"w": x, "none": normal(4, 0)}, "in.safetensors")
    assert fpjit.json(*QUANTIZE[:-1], "nvfp4", "--also=*")["total"]["bits_per_value"] == 4.5 + 1
    w = stored("w")
    assert_array_equal(w["tensor_scale"], [[np.abs(x).max() / np.float32(2688)]], strict=True)
    assert stored("none")["tensor_scale"].tolist() == [[1]]
    codes = np.stack([w["codes"] & 15, w["codes"] >> 4], axis=-1).reshape(2, 32)
    scales = w["scales"].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * w["tensor_scale"]
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.repeat(16, axis=1)
    assert_array_equal(decoded(fpjit)["w"], values)


@pytest.mark.parametrize("spec", ["nvfp4:rotate=16", "int4:block=16,rule=minmax"])
def test_a_kept_tensor_keeps_all_its_parts(fpjit, normal, spec):
    np.save("in.npy", normal(3, 32))
    fpjit(*QUANTIZE_NPY[:-1], spec)
    fpjit("quantize", "q.safetensors", "r.safetensors", "--to", "e4m3", "--keep", "array")
    assert Path("r.safetensors").read_bytes() == Path("q.safetensors").read_bytes()


def test_a_table_of_256_values_round_trips(fpjit, normal):
    table, x = np.sort(normal(256)), normal(5, 9)
    np.save("in.npy", x)
    spec = f"table:values=({','.join(map(str, table.tolist()))})"
    assert fpjit.json(*QUANTIZE_NPY[:-1], spec)["total"]["bits_per_value"] == 8
    nearest = np.abs(x[..., None].astype(np.float64) - table).argmin(axis=-1)
    assert_array_equal(stored("array")["codes"], nearest)
    assert_array_equal(decoded(fpjit)["array"], table[nearest])


def test_a_quantized_file_is_a_source_too(fpjit, normal):
    a, b = normal(8, 64), normal(8, 64)
    save_file({"a": a, "b[0]": b, "norm": a}, "in.safetensors")
    fpjit(*QUANTIZE, "--also", "*", "--keep", "no*")
    fpjit("quantize", "q.safetensors", "r.safetensors", "--to=bf16", "--also=norm", "--keep=b[0]")
    result = decoded(fpjit, "r.safetensors")
    assert_array_equal(result["a"], mx_round_trip(a))
    assert_array_equal(result["b[0]"], mx_round_trip(b))
    assert_array_equal(result["norm"], a.astype(ml_dtypes.bfloat16).astype(np.float32))

    fpjit("dequantize", "q.safetensors", "a.npy", "--tensor", "a", "--to", "f16")
    assert_array_equal(np.load("a.npy"), mx_round_trip(a).astype(np.float16), strict=True)
    fpjit.fails("dequantize", "q.safetensors", "all.npy", saying="--tensor NAME")
    fpjit.fails("dequantize", "q.safetensors", "a.npy", "--tensor", "c", saying="no tensor named")
    fpjit.fails(*QUANTIZE, "--keep", "nrom", saying="matches no tensor")


def test_files_of_format_version_1_open(fpjit):
    manifest = {"w": {"spec": "e2m1:block=32,scale=e8m0", "shape": [1, 1, 3], "scales": "w.scales"}}
    header = {
        "w": {"dtype": "U8", "shape": [1, 2], "data_offsets": [0, 2]},
        "w.scales": {"dtype": "U8", "shape": [1, 1], "data_offsets": [2, 3]},
        "__metadata__": {"fpjit.version": "1", "fpjit.tensors": json.dumps(manifest)},
    }
    write_raw("q.safetensors", header, b"\x21\x0f\x80")
    assert decoded(fpjit)["w"].tolist() == [[[1, 2, -12]]]


def test_unpadded_headers_and_misaligned_tensors(fpjit, normal):
    x = normal(5, 40)
    for padding in ("", "x", "xx"):
        entries = {"byte" + padding: ("U8", [1], b"\7"), "x": ("F32", [5, 40], x.tobytes())}
        write_entries("in.safetensors", entries)
        fpjit(*QUANTIZE)
        assert_array_equal(decoded(fpjit)["x"], mx_round_trip(x))


def test_narrow_types_of_other_tools(fpjit):
    nibbles = bytes.fromhex("214365f7")
    entries = {
        "a.f4": ("F4", [2, 8], nibbles * 2),
        "b.odd": ("F4", [2, 3], nibbles[:3]),
        "c.powers": ("F8_E8M0", [2], b"\x7f\x82"),
        "d.fp8": ("F8_E4M3", [2], b"\x7e\xb8"),
        "e.bf16": ("BF16", [1], b"\xc0\x3f"),
    }
    write_entries("in.safetensors", entries)
    done = fpjit("dequantize", "in.safetensors", "out.safetensors", "--to", "f32")
    assert "no scales in this file" in done.stderr
    assert {name: x.tolist() for name, x in load_file("out.safetensors").items()} == {
        "a.f4": [[0.5, 1, 1.5, 2, 3, 4, 6, -6]] * 2,
        "b.odd": [[0.5, 1, 1.5], [2, 3, 4]],
        "c.powers": [1, 8],
        "d.fp8": [448, -1],
        "e.bf16": [1.5],
    }
    fpjit(*QUANTIZE, "--keep", "b.odd")
    header, data = read_raw("q.safetensors")
    assert data[slice(*header["b.odd"]["data_offsets"])] == nibbles[:3]


def test_metadata_that_is_no_string_becomes_one(fpjit):
    metadata = {"step": 9, "tags": ["é", None], "none": None}
    write_raw("in.safetensors", {"w": entry(), "__metadata__": metadata}, bytes(8))
    fpjit(*QUANTIZE)
    decoded(fpjit)
    for path in ("q.safetensors", "out.safetensors"):
        with safe_open(path, "np") as file:
            assert {key: json.loads(file.metadata()[key]) for key in metadata} == metadata


def test_a_rearranged_copy_goes_to_tmpdir(fpjit, normal, tmp_path):
    np.save("in.npy", np.asfortranarray(normal(3, 5)))
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    fpjit.fails(*QUANTIZE_NPY, saying="scratch: No such file", env=environment)
    os.mkdir("scratch")
    fpjit(*QUANTIZE_NPY, env=environment)
    assert os.listdir("scratch") == []


def test_dequantize_tells_of_overflow(fpjit):
    save_file({"w": np.float32([1e6, 1])}, "in.safetensors")
    words = ("dequantize", "in.safetensors", "out.safetensors", "--to", "f16")
    assert "too large for f16" in fpjit(*words).stderr
    assert fpjit.json(*words)["became_not_finite"] == 1


@pytest.mark.parametrize("name", ["q.pt", "q.NPZ", "-", "q.safetensors:w"])
def test_an_output_is_not_named_as_another_kind_of_file(fpjit, name):
    save_file({"w": np.float32([1])}, "in.safetensors")
    fpjit.fails("quantize", "in.safetensors", name, "--to=e4m3", saying="end its name in")


def test_a_header_has_up_to_100_mb(fpjit):
    header = b'{"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}'
    write_raw("in.safetensors", header.ljust(10**8), bytes(4))
    assert fpjit.json(*QUANTIZE)["total"]["values"] == 1
    write_raw("in.safetensors", header.ljust(10**8 + 1), bytes(4))
    fpjit.fails(*QUANTIZE, saying="the limit is 100 MB")


def test_a_tensor_has_up_to_64_dimensions(fpjit):
    write_entries("in.safetensors", {"w": ("F32", [1] * 64, bytes(4))})
    assert fpjit.json(*QUANTIZE)["total"]["values"] == 1
    write_entries("in.safetensors", {"w": ("F32", [1] * 65, bytes(4))})
    fpjit.fails(*QUANTIZE, saying="64")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8", ">f2"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_every_way_of_saving_an_array(fpjit, normal, version, dtype, order):
    x = normal(3, 5, 40).astype(np.float16)
    with open("in.npy", "wb") as file:
        np.lib.format.write_array(file, x.astype(dtype, order=order), version)
    fpjit(*QUANTIZE_NPY)
    fpjit("dequantize", "q.safetensors", "out.npy")
    assert_array_equal(np.load("out.npy"), mx_round_trip(x), strict=True)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_arrays_of_ml_dtypes_need_their_format(fpjit, normal, name):
    x = normal(3, 7).astype(getattr(ml_dtypes, name))
    np.save("in.npy", x)
    fpjit.fails(*QUANTIZE_NPY, saying=", with --from")
    fpjit.fails(*QUANTIZE_NPY, "--from", "f32", saying="cannot be f32")
    fpjit("dequantize", "in.npy", "out.npy", "--from", name)
    assert_array_equal(np.load("out.npy"), x.astype(np.float32))


def quantized(version="1", **fields):
    record = {"spec": "mxfp8", "shape": [8], "scales": "s"} | fields
    metadata = {"fpjit.version": version, "fpjit.tensors": json.dumps({"x": record})}
    return {"x": entry("U8", [8]), "s": entry("U8", [1], [8, 9]), "__metadata__": metadata}


@pytest.mark.parametrize(
    ("header", "saying"),
    [
        ({"x": entry(shape=[3])}, "tensor 'x': its offsets, 0 to 8, disagree with its shape"),
        ({"x": entry(offsets=[8, 16])}, "pass the end"),
        ({"x": entry(offsets=[-8, 0])}, "disagree"),
        ({"x": entry(), "y": entry(offsets=[4, 12])}, "overlap"),
        ({"x": entry(dtype="F128")}, "dtype 'F128' is unknown"),
        ({"x": entry(shape=[-2, -1])}, "negative"),
        ({"x": entry(shape=[2**62, 2**62])}, "too large"),
        ({"x": {"dtype": "F32"}}, "damaged"),
        (b'{"x": 1, "x": 2}', "duplicate"),
        (b"{nonsense", "not a JSON object"),
        (quantized(version="4"), "format version is '4'"),
        (quantized(codes="t"), "has no codes for it"),
        (quantized(columns=3), "make no row of 3 values"),
        (quantized(columns=-8), "make no row of -8 values"),
        (quantized(spec="e9m9"), "1 to 8 exponent bits"),
        (quantized(shape=[9]), "need 9 bytes of codes"),
        (quantized(scales="t"), "has no scales for it"),
        (quantized(scales="x"), "has no scales for it"),
        (quantized(spec="mxfp8:block=2"), "need 4 bytes of scales"),
        (quantized(spec="e4m3"), "has no block"),
        (quantized(zeros="s"), "is no integer"),
        (quantized(spec="int8:block=8,scale=e4m3,rule=minmax"), "has no zeros for it"),
        (quantized(spec="e4m3:block=8,scale=e4m3,tensor_scale=yes"), "has no tensor_scale for it"),
        (quantized(tensor_scale="s"), "has no tensor_scale for it"),
    ],
)
def test_damaged_headers(fpjit, header, saying):
    write_raw("in.safetensors", header, bytes(12))
    Path("q.safetensors").write_text("the old output")
    fpjit.fails(*QUANTIZE, saying=saying)


@pytest.mark.parametrize(
    ("contents", "saying"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"PK\3\4" + bytes(40), "PyTorch pickle"),
        (b"\x80\x04\x95" + bytes(40), "pickle"),
        (b'{"weight_map": {}}', "sharded checkpoint"),
        (b"1.0, 2.0, 3.0, 4.0\n", "not a .safetensors or .npy file"),
        (b"\xff\0\0\0\0\0\0\0{}", "cut short"),
        (b"\x93NUMPY\x09\0", "version 9"),
    ],
)
def test_other_things_in_place_of_the_file(fpjit, contents, saying):
    Path("in.safetensors").write_bytes(contents)
    fpjit.fails(*QUANTIZE, saying=saying)


def test_arrays_that_are_not_numbers(fpjit):
    for array, saying in [(["a"], "type 'U1'"), (np.zeros(1, "f4,f4"), "structured array")]:
        np.save("in.npy", array)
        fpjit.fails(*QUANTIZE_NPY, saying=saying)


def test_no_damage_causes_a_crash(fpjit, normal):
    np.save("in.npy", normal(2, 3))
    fpjit(*QUANTIZE_NPY)
    generator = np.random.default_rng(2)
    for name in ("in.npy", "q.safetensors"):
        whole = Path(name).read_bytes()
        for length in range(0, len(whole), 7):
            Path("bad").write_bytes(whole[:length])
            fpjit.fails("dequantize", "bad", "out.npy", saying="fpjit: bad: ")
        for _ in range(150):
            damaged = bytearray(whole)
            damaged[generator.integers(len(whole))] = generator.choice(list(b"019-,'\"[(\0\xff"))
            Path("bad").write_bytes(damaged)
            done = subprocess.run([fpjit.path, "dequantize", "bad", "o.npy"], capture_output=True)
            assert done.returncode == 0 or (done.returncode == 1 and done.stderr)


def test_memory_does_not_grow_with_a_tensor(fpjit, monkeypatch):
    monkeypatch.setenv("FPJIT_THREADS", "2")
    write_zeros("in.safetensors", 2, 8192)
    Path("config.json").write_text("{}")
    small_heap = limit(resource.RLIMIT_DATA, 64 << 20)
    fpjit(*QUANTIZE[:-1], "e4m3:block=tensor", preexec_fn=small_heap)
    fpjit("dequantize", "q.safetensors", "out.npy", "--tensor=w0", preexec_fn=small_heap)
    assert np.load("out.npy", mmap_mode="r").shape == (8192, 8192)
    os.remove("out.npy")


def test_names_stay_text_and_nan_is_reported(fpjit):
    name = 'a\x1b[31m\n"%s\\é\u202e'
    save_file({name: np.float32([1, np.nan]), "fine": np.float32([5.5])}, "in.safetensors")
    printed = fpjit(*QUANTIZE).stdout
    assert 'a\\x1b[31m\\x0a"%s\\é\\xe2\\x80\\xae' in printed
    assert "(leaving out 1 that were NaN or infinite)  (1 became NaN or infinite)" in printed
    report = fpjit.json(*QUANTIZE)
    assert {t["name"] for t in report["tensors"]} == {name, "fine"}
    total = report["total"]
    assert (total["rms_error"], total["not_finite"], total["became_not_finite"]) == ("inf", 1, 1)
    assert [t["rms_error"] for t in report["tensors"] if t["name"] == "fine"] == [0.5]
    sizes = [os.path.getsize(path) for path in QUANTIZE[1:3]]
    assert [report["bytes_in"], report["bytes_out"]] == sizes
    assert np.isnan(decoded(fpjit)[name]).all()
