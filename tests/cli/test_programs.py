"""run and emit, on the programs in examples/."""

import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import mx_round_trip
from safetensors.numpy import load_file, save_file

EXAMPLES = Path(__file__).parents[2] / "examples"
TARGETS = ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"]


def round_trip(fpjit, x, spec):
    np.save("plain.npy", x)
    fpjit("quantize", "plain.npy", "plain.safetensors", "--to", spec)
    fpjit("dequantize", "plain.safetensors", "plain.npy")
    return np.load("plain.npy")


def test_linear(fpjit, normal):
    x, w = normal(2, 5, 70).astype(ml_dtypes.bfloat16), normal(9, 70)
    np.save("x.npy", x)
    np.save("w.npy", w)
    fpjit("quantize", "w.npy", "w.safetensors", "--to", "mxfp4")
    fpjit("run", EXAMPLES / "linear.fpir", "x=x.npy", "w=w.safetensors", "y=y.npy")
    q = round_trip(fpjit, x.astype(np.float32), "e3m1:bias=5,block=32,scale=e8m0")
    assert_allclose(np.load("y.npy"), q @ mx_round_trip(w).T, atol=1e-4, strict=True)


def test_round_trip(fpjit, normal):
    x = normal(20, 50)
    np.save("x.npy", x)
    words = ("run", EXAMPLES / "round_trip.fpir", "x=x.npy", "rounded=rounded.npy")
    report = fpjit.json(*words)
    rounded = round_trip(fpjit, x, "e2m2:block=16,scale=(ue5m3:bias=20)")
    assert_array_equal(np.load("rounded.npy"), rounded)
    assert report["outputs"][1]["values"] == np.abs(rounded - x).max(axis=1).tolist()
    assert "error: 20x1 f32\n" in fpjit(*words).stdout


def test_both_ways(fpjit, normal):
    x = normal(40, 70).astype(ml_dtypes.float8_e5m2).astype(np.float32)
    np.save("x.npy", x)
    words = ("run", EXAMPLES / "both_ways.fpir", "x=x.npy")
    fpjit.fails(*words, saying="--seed", status=2)
    fpjit(*words, "rows=q.safetensors", "columns=q.safetensors", "--seed", 1)
    fpjit("dequantize", "q.safetensors", "out.safetensors")
    assert_array_equal(load_file("out.safetensors")["rows"], x)
    assert_array_equal(load_file("out.safetensors")["columns"], x.T)
    fpjit(*words, "columns=columns.npy", "--seed", 1)
    assert_array_equal(np.load("columns.npy"), x.T)
    for other, saying in [("a.npy", "one tensor"), ("./a.npy", "the same file")]:
        fpjit.fails(*words, "rows=a.npy", f"columns={other}", "--seed=1", saying=saying, status=2)


def test_mlp(fpjit, normal):
    # Small integers keep the first product exact, so the hidden layer rounds alike.
    x, bias = np.round(normal(6, 32)), np.round(normal(64))
    up, down = normal(64, 32), normal(32, 64)
    save_file({"x": x, "bias": bias}, "in.safetensors")
    save_file({"up": up, "other": down}, "plain.safetensors")
    fpjit("quantize", "plain.safetensors", "w.safetensors", "--to", "mxfp4")
    words = ["run", EXAMPLES / "mlp.fpir", "x=in.safetensors", "bias=in.safetensors", "y=y.npy"]
    words += ["up=w.safetensors", "down=w.safetensors:other"]
    fpjit.fails(*words, saying="gain=NUMBER", status=2)
    fpjit(*words, "gain=0.5")
    hidden = mx_round_trip(np.maximum(x @ mx_round_trip(up).T + bias, 0), ml_dtypes.float8_e4m3fn)
    assert_allclose(np.load("y.npy"), 0.5 * hidden @ mx_round_trip(down).T + x, atol=1e-4)


@pytest.mark.parametrize("spec", ["nvfp4:rotate=16", "int4:block=16,rule=minmax", "nf4"])
def test_inputs_and_outputs_have_all_their_parts(fpjit, normal, spec):
    x = normal(5, 48)
    expected = round_trip(fpjit, x, spec)
    np.save("x.npy", x)
    Path("encode.fpir").write_text(
        f"type t = {spec}\n%x = input f32\n%q = cast %x to t\noutput %q\n"
    )
    Path("decode.fpir").write_text(
        f"type t = {spec}\n%q = input t\n%y = cast %q to f32\noutput %y\n"
    )
    (printed,) = fpjit.json("run", "encode.fpir", "x=x.npy")["outputs"]
    assert printed["values"] == expected.ravel().tolist()
    fpjit("run", "encode.fpir", "x=x.npy", "q=q.safetensors")
    fpjit("run", "decode.fpir", "q=q.safetensors", "y=y.npy")
    assert_array_equal(np.load("y.npy"), expected)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("%y = gemm %x, %w.T", (2, 3, 6)),
        ("%y = gemm %w, %x.T", (6, 6)),
        ("%y = add %w, %x", (2, 3, 6)),
        ("%t = transpose %x\n%y = gemm %t, %w", (6, 6)),
    ],
)
def test_an_output_has_the_leading_dimensions_of_its_rows(fpjit, normal, body, shape):
    save_file({"w": normal(6, 6), "x": normal(2, 3, 6)}, "in.safetensors")
    program = f"%w = input f32\n%x = input f32\n{body}\noutput %y"
    fpjit("run", "-", "w=in.safetensors", "x=in.safetensors", "y=y.npy", input=program)
    assert np.load("y.npy").shape == shape


def test_run_says_how_it_reads_raw_codes(fpjit):
    np.save("x.npy", np.ones(2, ml_dtypes.bfloat16))
    done = fpjit("run", "-", "x=x.npy", input="%x = input bf16\n%y = neg %x\noutput %y")
    assert "is read as bf16" in done.stderr and "-1" in done.stdout


def test_run_says_what_is_wrong(fpjit, normal):
    np.save("x.npy", normal(3, 4))
    np.save("half.npy", normal(4, 4).astype(np.float16))
    Path("p.fpir").write_text("%a = input f32\n%b = input f32\n%c = gemm %a, %b\noutput %c\n")
    words = ("run", "p.fpir", "a=x.npy")
    fpjit.fails(*words, saying="the input 'b' needs a file", status=2)
    fpjit.fails(*words, "d=x.npy", saying="its names are a, b, c", status=2)
    fpjit.fails(*words, "b=x.npy", "c=c.npy", saying="line 3: cannot multiply 3x4 by 3x4")
    fpjit.fails(
        *words, "b=half.npy", "c=c.npy", saying="f16, but the graph has f32; `fpjit quantize"
    )
    fpjit.fails(*words, "b=x.npy", "c=x.npy", saying="same file")
    fpjit.fails("run", "-", input="%a = inptu f32", saying="line 1, column 6")
    fpjit.fails("run", "missing.fpir", saying="missing.fpir: No such file")


def test_a_file_of_text_has_up_to_64_mib(fpjit):
    with open("p.fpir", "wb") as file:
        file.truncate(2**26 + 1)
    assert "64 MiB" in fpjit("emit", "p.fpir", status=1).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_program_saved_on_windows(fpjit, encoding):
    clean = EXAMPLES / "mlp.fpir"
    Path("p.fpir").write_text("# café\n" + clean.read_text(), encoding=encoding, newline="\r\n")
    assert fpjit("emit", "p.fpir").stdout == fpjit("emit", clean).stdout


def test_text_that_is_not_utf_8_is_named(fpjit):
    Path("p.fpir").write_text((EXAMPLES / "mlp.fpir").read_text(), encoding="utf-16")
    fpjit.fails(
        "emit", "p.fpir", saying="byte 4 is zero; if it is saved as UTF-16, save it as UTF-8"
    )
    fpjit.fails("tune", "--import", "p.fpir", saying="save it as UTF-8")
    Path("p.fpir").write_text("%café = input f32", encoding="cp1252")
    fpjit.fails("emit", "p.fpir", saying="0xe9")


def test_emit_shows_each_stage(fpjit):
    def stage(name, *more):
        return fpjit("emit", EXAMPLES / "linear.fpir", "--stage", name, *more).stdout

    passes = [line for line in stage("graph").splitlines() if line.startswith("# pass")]
    assert passes == ["# pass 1, on the product %y, writes the output y"]
    assert fpjit("emit", "-", "--stage=graph", input=stage("graph")).stdout == stage("graph")
    assert "smax i32" in stage("lanes")
    assert "<16 x i32>" in stage("source", "--target", "x86-64-v4")
    for target, register in [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm"), ("aarch64", ".4s")]:
        lines = stage("asm", "--target", target).splitlines()
        assert any(("vfmadd" in line or "fmla" in line) and register in line for line in lines)
    fpjit.fails("emit", EXAMPLES / "linear.fpir", "--target=sparc", saying="the choices are x86")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.fpir")), ids=lambda path: path.stem)
def test_objects_need_no_outside_symbols(fpjit, example, target):
    if example.stem == "pick4":
        uses = "%x = input f32\n%q = cast %x to pick4\n%y = gemm %x, %q.T\noutput %y"
        Path("uses.fpir").write_text(example.read_text() + uses)
        example = "uses.fpir"
    code = fpjit("emit", example, "--stage=object", "--target", target, text=False).stdout
    Path("kernel.o").write_bytes(code)
    symbols = subprocess.check_output(["readelf", "--symbols", "--wide", "kernel.o"], text=True)
    assert "fpjit_" in symbols
    assert symbols.count(" UND") == 1  # The table's empty first entry.
