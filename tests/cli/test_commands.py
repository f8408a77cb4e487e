"""info, cast, verify, cache, doctor, the demo, and the command line itself."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

ML_DTYPES = [name for name in dir(ml_dtypes) if re.fullmatch(r"float[468]_e\w+|u?int[24]", name)]


def test_info(fpjit):
    printed = fpjit("info", "E4M3 : block=16, scale=e8m0").stdout
    assert "-448 to 448" in printed
    assert re.search(r"bits per value +8\.5\n", printed)
    report = fpjit.json("info", "e3m1:bias=5,nan=fnuz")
    assert (report["largest"], report["least_positive"], report["nan_code"]) == (6, 2**-5, "0x10")
    assert {report[key] for key in ("table_size", "rotate", "zeros", "tensor_scale")} == {None}
    assert "0x07  6\n" in fpjit("info", "e2m1", "--values").stdout
    fpjit.fails("info", "f32", "--values", saying="up to 16 bits")
    fpjit.fails("info", "e4m3:round=nearest", saying="the choices are even, away")


@pytest.mark.parametrize("name", ML_DTYPES)
def test_the_names_of_ml_dtypes_have_the_same_values(fpjit, name):
    values = np.array(fpjit.json("info", name, "--values")["values"], dtype=np.float64)
    codes = np.arange(len(values), dtype=np.uint8)
    assert_array_equal(values, codes.view(getattr(ml_dtypes, name)).astype(np.float64))


def test_cast(fpjit):
    printed = fpjit("cast", "e4m3", "-431.99999999999994", "0x1p-9", "-inf", "1e9", "-0").stdout
    assert [line.split()[1:] for line in printed.splitlines()] == [
        ["0xfd", "-416"],
        ["0x01", "0.001953125"],
        ["0x7f", "nan"],
        ["0x7e", "448"],
        ["0x80", "-0"],
    ]
    assert fpjit.json("cast", "mxfp4", 11, 1) == {
        "spec": "e2m1:block=32,scale=e8m0",
        "numbers": [
            {"input": 11, "code": "0x07", "value": 12, "scale_code": "0x80", "scale": 2},
            {"input": 1, "code": "0x01", "value": 1, "scale_code": "0x80", "scale": 2},
        ],
    }
    fpjit.fails("cast", "e4m3", "1,5", saying="'1,5' is not a number")
    fpjit.fails("cast", "e4m3", "1e999", saying="outside the range")


def test_info_on_tables_zero_points_and_rotation(fpjit):
    printed = fpjit("info", "nf4").stdout
    assert "a table of 16 values" in printed
    assert re.search(r"bits per value +4\.5\n", printed)
    assert fpjit.json("info", "table:values=(-1,0,2)", "--values")["values"] == [-1, 0, 2, "nan"]
    assert fpjit.json("info", "uint4:block=32,rule=minmax")["bits_per_value"] == 4 + 40 / 32
    assert "zero points" in fpjit("info", "uint4:block=32,rule=minmax").stdout
    printed = fpjit("info", "nvfp4:rotate=16").stdout
    assert "tensor scale" in printed
    assert "runs of 16 along a row" in printed
    report = fpjit.json("info", "nvfp4:rotate=16")
    assert (report["tensor_scale"], report["rotate"], report["zeros"]) == ("f32", "1x16", None)


def test_cast_shows_every_part(fpjit):
    assert fpjit.json("cast", "int4:block=2,zeros=yes", -2, 13, 0, -30)["numbers"][1:3] == [
        dict(input=13, code="0x07", value=13, scale_code="0x3f800000", scale=1, zero_point=-6),
        dict(input=0, code="0x07", value=0, scale_code="0x40000000", scale=2, zero_point=7),
    ]
    printed = fpjit("cast", "nvfp4", 5376).stdout
    assert printed == "5376\t0x07\t5376\tscale 0x7e = 448\ttensor scale 2\n"
    assert fpjit.json("cast", "nvfp4", 5376)["tensor_scale"] == 2
    assert fpjit.json("cast", "table:values=(-1,0,2)", 1.25)["numbers"][0]["code"] == "0x02"
    rotated = fpjit.json("cast", "mxfp4:rotate=4", 3, 3, 3, 3)["numbers"]
    assert [(n["code"], n["value"]) for n in rotated] == [("0x07", 3)] + [("0x00", 3)] * 3
    fpjit.fails("cast", "mxfp4:rotate=4", 1, 2, 3, saying="does not divide a row of 3 values")


def test_stochastic_rounding_needs_a_seed(fpjit):
    words = ("cast", "int4:round=stochastic", *[0.5] * 40)
    fpjit.fails(*words, saying="--seed", status=2)
    assert fpjit(*words, "--seed=1").stdout == fpjit(*words, "--seed", "1").stdout
    assert fpjit(*words, "--seed=1").stdout != fpjit(*words, "--seed=2").stdout


def test_verify(fpjit):
    report = fpjit.json("verify", "e3m1:bias=5,nan=fnuz", "--samples", 2**20)
    assert (report["checked"], report["mismatches"]) == (2**20, 0)


@pytest.mark.parametrize("spec", ["nf4", "nvfp4:rotate=16", "int4:block=32,rule=minmax"])
def test_verify_takes_every_kind_of_scaling(fpjit, spec):
    report = fpjit.json("verify", spec, "--samples", 2**16)
    assert report["checked"] >= 2**16
    assert report["mismatches"] == 0


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ((), "usage: fpjit COMMAND"),
        (("quantise",), "unknown command 'quantise'"),
        (("info",), "info needs SPEC"),
        (("info", "e4m3", "e5m2"), "unexpected argument 'e5m2'"),
        (("info", "e4m3", "--value"), "unknown option '--value'"),
        (("verify", "e4m3", "--samples"), "needs a value"),
        (("verify", "e4m3", "--samples", "-1"), "whole number"),
        (("verify", "e4m3", "--samples", "0"), "at least 1"),
        (("quantize", "a", "b"), "needs --to"),
        (("quantize", "a", "b.npy", "--to", "e4m3"), ".safetensors"),
        (("dequantize", "a", "b", "--to", "mxfp4"), "f16, bf16, f32 or f64"),
        (("cache", "purge"), "info, clear"),
    ],
)
def test_misuse(fpjit, words, saying):
    fpjit.fails(*words, saying=saying, status=2)


def test_help(fpjit):
    assert "dequantize" in fpjit("--help").stdout
    assert "--keep PATTERN" in fpjit("quantize", "--help").stdout
    assert re.fullmatch(r"fpjit \d+\.\d+\.\d+\n", fpjit("--version").stdout)


def test_cache_and_log(fpjit, monkeypatch):
    monkeypatch.setenv("FPJIT_CACHE_DIR", "kernels")
    monkeypatch.setenv("FPJIT_LOG", "1")
    assert fpjit("cast", "e2m2", 1).stderr.count("compiled") == 2
    second = fpjit("cast", "e2m2", 1).stderr
    assert (second.count("compiled"), second.count("disk cache hit")) == (0, 2)
    assert fpjit.json("cache", "info")["entries"] == 2
    assert fpjit.json("cache", "clear")["entries"] == 0


def test_doctor_says_what_is_missing(fpjit, monkeypatch):
    report = fpjit.json("doctor")
    assert report.pop("gpu_kernel")["ok"] is None
    assert all(check["ok"] for check in report.values())
    for name in ("fpjit", "libfpjit.so.0"):
        shutil.copy(fpjit.path.parent / name, name)
    fpjit.path = Path("fpjit").resolve()
    assert "libfpjit-llvm.so" in fpjit("doctor", status=1).stdout
    assert "448" in fpjit("info", "e4m3").stdout
    monkeypatch.setenv("FPJIT_CPU", "sparc")
    assert "unknown instruction set" in fpjit("doctor", status=1).stdout


def test_only_our_own_symbols_are_exported(fpjit):
    def exported(name):
        listing = subprocess.check_output(["nm", "-D", "--defined-only", fpjit.path.parent / name])
        return set(listing.decode().split()[2::3])

    for library, names in [("libfpjit.so", "fpjit.h"), ("libfpjit-files.so", "fpjit_*.h")]:
        header = "".join(
            path.read_text() for path in (Path(__file__).parents[2] / "include").glob(names)
        )
        assert exported(library) == set(re.findall(r"FPJIT_API [^(#]*?(fpjit_\w+)\(", header))
    assert exported("libfpjit-llvm.so") == {"fpjit_llvm_module"}


def test_the_demo_compiles_nothing_the_second_time(demo, monkeypatch, normal):
    monkeypatch.setenv("FPJIT_CACHE_DIR", os.path.abspath("kernels"))
    # Products of other shapes may have the same code, so even the first run loads some.
    counts = re.search(
        r"Kernels compiled: (\d+)\. Loaded from the disk cache: (\d+)", demo().stdout
    )
    compiled, loaded = map(int, counts.groups())
    assert compiled == len(list(Path("kernels").iterdir()))
    assert f"Kernels compiled: 0. Loaded from the disk cache: {compiled + loaded}." in demo().stdout

    save_file({"w": normal(96, 64), "bias": normal(96)}, "model.safetensors")
    printed = demo("model.safetensors").stdout
    bits, sqnr = re.search(r"^mxfp4 +(\S+) +(\S+) dB", printed, re.MULTILINE).groups()
    assert (bits, float(sqnr)) == ("4.25", pytest.approx(18.8, abs=0.5))
    sizes = dict(re.findall(r"^(nf4|nvfp4|uint4 minmax) +(\S+)", printed, re.MULTILINE))
    assert sizes == {"nf4": "4.50", "nvfp4": "4.51", "uint4 minmax": "4.38"}
    demo.fails("missing.safetensors", saying="No such file")
