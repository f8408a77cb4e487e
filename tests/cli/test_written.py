"""Written formats on the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parents[2]
SHIPPED = sorted(ROOT.glob("formats/*.fpir"))


@pytest.fixture(autouse=True)
def pick4(tmp_path):
    shutil.copy(ROOT / "examples" / "pick4.fpir", tmp_path)


def test_the_list_names_all_that_ship_and_each_is_short(fpjit):
    listed = fpjit.json("info", "--list")["formats"]
    assert [entry["spec"] for entry in listed] == [path.stem for path in SHIPPED]
    assert all(entry["title"] for entry in listed) and len(listed) >= 23
    assert max(len(path.read_text().splitlines()) for path in SHIPPED) <= 45
    assert "3.125  LUT-B" in fpjit("info", "--list").stdout


def test_a_copy_of_a_shipped_format_is_that_format_until_it_changes(fpjit):
    source = fpjit("info", "q8_0", "--source").stdout
    Path("mine.fpir").write_text(source)
    assert fpjit.json("info", "@mine.fpir")["spec"] == "q8_0"
    Path("mine.fpir").write_text(source.replace("127", "100"))
    assert fpjit.json("info", "@mine.fpir")["spec"].startswith("format q8_0;")


def test_info_shows_planes_bits_and_the_kernel(fpjit):
    shown = fpjit("info", "@pick4.fpir", "--plot", "pick4.svg").stdout
    for words in ("is_int: uint1, for each 1x16", "5.0625", "one of 2 tables", "by integers"):
        assert words in shown
    assert "pick4" in Path("pick4.svg").read_text()
    assert "plus an offset" in fpjit.json("info", "q4_k")["kernel"]
    assert fpjit.json("info", "@pick4.fpir:rotate=16")["name"] == "pick4:rotate=16"


def test_no_kernel_is_chosen_by_a_name(fpjit):
    source = fpjit("info", "q4_0", "--source").stdout.replace("format q4_0", "format other")
    product = "%a = input f32\n%b = input {}\n%c = gemm %a, %b.T\noutput %c"
    Path("shipped.fpir").write_text(product.format("q4_0"))
    Path("own.fpir").write_text(source + product.format("other"))
    assert fpjit("emit", "own.fpir").stdout == fpjit("emit", "shipped.fpir").stdout


def test_errors_name_the_file_line_and_column(fpjit):
    Path("bad.fpir").write_text(Path("pick4.fpir").read_text().replace("int4)", "int8)", 1))
    fpjit.fails("info", "@bad.fpir", saying="bad.fpir: line 8, column 36: bits: the widths differ")
    fpjit.fails("cast", "@none.fpir", "1", saying="none.fpir")
    fpjit.fails("info", "@pick4.fpir", "--values", saying="all its planes")
    fpjit.fails("info", saying="SPEC, FILE or --list", status=2)


def test_cast_shows_each_plane(fpjit):
    first, second = fpjit.json("cast", "@pick4.fpir", "7", "-5")["numbers"]
    assert first == {"input": 7, "value": 7, "planes": {"codes": 7, "scale": 1, "is_int": 1}}
    assert second["planes"]["codes"] == 11
    assert "-5\t-5\tcodes 11\tscale 1\tis_int 1" in fpjit("cast", "@pick4.fpir", "7", "-5").stdout


def test_verify_takes_one(fpjit):
    assert fpjit.json("verify", "@pick4.fpir", "--samples", "50000")["mismatches"] == 0


def test_a_plan_and_a_file_carry_the_definition(fpjit, normal):
    save_file({"fc.weight": normal(24, 100)}, "in.safetensors")
    fpjit("quantize", "in.safetensors", "direct.safetensors", "--to", "@pick4.fpir")
    words = ("--spec", "@pick4.fpir", "--spec", "mx4", "--budget", "6", "--plan", "plan.json")
    fpjit("sweep", "in.safetensors", *words)
    Path("pick4.fpir").unlink()
    assert json.loads(Path("plan.json").read_text())["tensors"]["fc.weight"].startswith("format")
    fpjit("quantize", "in.safetensors", "planned.safetensors", "--plan", "plan.json")
    assert Path("planned.safetensors").read_bytes() == Path("direct.safetensors").read_bytes()
    fpjit("dequantize", "planned.safetensors", "out.safetensors")
    error = load_file("out.safetensors")["fc.weight"] - load_file("in.safetensors")["fc.weight"]
    assert 0.05 < np.sqrt(np.mean(error**2)) < 0.085


def test_tune_takes_one(fpjit):
    assert (
        "narrow" in fpjit("tune", "1x64x256", "--a", "f32", "--b", "@pick4.fpir.T", "--list").stdout
    )
