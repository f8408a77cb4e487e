import contextlib
import csv
import json
import os
import pty
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from oracles import INDEX, shard
from safetensors.numpy import load_file, save_file

FEW = ("--spec", "mxfp4", "--spec", "int6:block=32", "--spec", "mxfp8")
HOSTILE = ["=1+1", "1.10", "'q", '<a href="x">&', "red\x1b[31m\n,", "rtl\u202e", "名前\uffff"]


@pytest.fixture
def model(normal):
    tensors = {"a.weight": normal(40, 64), "a.bias": normal(40), "b.weight": normal(64, 96) / 50}
    tensors |= {"ids": np.arange(4), "mask": np.ones(2, bool), "none": normal(0), "one": normal()}
    save_file({name: np.asarray(x) for name, x in tensors.items()}, "in.safetensors")
    return load_file("in.safetensors")


def totals(report):
    return [
        {key: pytest.approx(x, rel=1e-12) if type(x) is float else x for key, x in row.items()}
        for row in report["candidates"]
    ]


def test_the_table_shows_the_front_or_everything(fpjit, model):
    ranges = ("sweep", "in.safetensors", "--bits", "4..8", "--block", "32", "--scale", "e8m0,f16")
    report = fpjit.json(*ranges)
    front = [row["spec"] for row in report["candidates"] if row["on_front"]]
    rows = [line.split() for line in fpjit(*ranges).stdout.splitlines() if "block=" in line]
    assert [row[-1] for row in rows] == front and len(front) < len(report["candidates"]) == 38
    assert fpjit(*ranges, "--all").stdout.count("block=") == 38
    assert {row["name"] for row in report["left_out"]} == {"ids", "mask", "none", "a.bias", "one"}
    assert report["values"] == 40 * 64 + 64 * 96
    assert fpjit.json(*ranges, "--also", "*")["values"] == 40 * 64 + 40 + 64 * 96 + 1


def test_it_agrees_with_quantize(fpjit, model):
    (found,) = fpjit.json("sweep", "in.safetensors", "--spec", "nvfp4", "--skip", "none")[
        "candidates"
    ]
    done = fpjit.json(
        "quantize", "in.safetensors", "out.safetensors", "--to", "nvfp4", "--keep", "none"
    )
    for key in ("bits_per_value", "sqnr_db", "rms_error", "largest_error"):
        assert found[key] == pytest.approx(done["total"][key], rel=1e-6)


def test_a_checkpoint_is_its_tensors_however_it_is_given(fpjit, model):
    expected = totals(fpjit.json("sweep", "in.safetensors", *FEW))
    folder, bare = shard(model), shard(model, "bare", index=False)
    (folder / "consolidated.safetensors").write_bytes(Path("in.safetensors").read_bytes())
    (bare / "._model-00001-of-00002.safetensors").write_bytes(b"\0\5\x16\7")
    for source in (folder, f"{folder}/", folder / INDEX, bare):
        assert fpjit.json("sweep", source, *FEW)["candidates"] == expected
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_text(text, encoding="utf-16")
    fpjit.fails("sweep", folder / INDEX, *FEW, saying="save it as UTF-8")
    (folder / INDEX).write_text(f"\n{text}", encoding="utf-8-sig", newline="\r\n")
    assert fpjit.json("sweep", folder / INDEX, *FEW)["candidates"] == expected
    fpjit("dequantize", folder, "joined.safetensors")
    joined = load_file("joined.safetensors")
    assert joined.keys() == model.keys() and all(np.array_equal(joined[n], model[n]) for n in model)


def test_a_damaged_checkpoint_is_named(fpjit, model):
    folder, second = shard(model), "model-00002-of-00002.safetensors"
    fpjit.fails("quantize", folder, folder / second, "--to", "e4m3", saying="same file")
    fpjit.fails("sweep", folder, *FEW, "--out", folder / INDEX, saying="same file")
    good = json.loads((folder / INDEX).read_text())["weight_map"]
    for change, saying in [
        ({"lost": second}, "puts 'lost' in"),
        ({"ids": "../in.safetensors"}, "beside the index"),
        ({"ids": "gone.safetensors"}, "the shard gone.safetensors: cannot open it"),
    ]:
        (folder / INDEX).write_text(json.dumps({"weight_map": good | change}))
        fpjit.fails("sweep", folder, saying=saying)
    (folder / INDEX).write_text('{"weight_map": {')
    fpjit.fails("sweep", folder, saying="not JSON")
    (folder / INDEX).unlink()
    (folder / second).write_text("version https://git-lfs.github.com/spec/v1\n")
    fpjit.fails("sweep", folder, saying="git lfs pull")
    (folder / second).write_bytes(Path("in.safetensors").read_bytes())
    fpjit.fails("sweep", folder, saying="is in both")
    (folder / second).unlink()
    fpjit.fails("sweep", folder, saying="one of 2 shards")


def test_another_tools_codes_are_never_read_without_their_scales(fpjit, normal):
    codes = normal(4, 32).astype(ml_dtypes.float8_e4m3fn)
    folder = shard({"l.weight": codes, "l.weight_scale_inv": normal(1), "norm": normal(32)})
    report = fpjit.json("sweep", folder, *FEW, "--also", "*")
    assert [t["name"] for t in report["tensors"]] == ["norm"]
    assert "'l.weight_scale_inv'" in report["left_out"][0]["reason"]
    plot = ("info", "e4m3", "--plot", "p.svg", "--over", folder, "--tensor", "l.weight")
    fpjit.fails(*plot, saying="looks like its scales")


def test_every_kind_of_npy_file(fpjit, normal):
    x = normal(6, 40).astype(ml_dtypes.bfloat16)
    np.save("plain.npy", x.astype(np.float32))
    np.save("odd.npy", np.asfortranarray(x.astype(">f4")))
    np.save("raw.npy", x)
    expected = totals(fpjit.json("sweep", "plain.npy", *FEW))
    assert fpjit.json("sweep", "odd.npy", *FEW)["candidates"] == expected
    assert fpjit.json("sweep", "raw.npy", *FEW, "--from", "bf16")["candidates"] == expected
    fpjit.fails("sweep", "raw.npy", saying="with --from")
    fpjit.fails("sweep", "plain.npy", "--from", "bf16", saying="no meaning")


def test_quantize_follows_a_plan(fpjit, model):
    save_file(model | {"bad": np.float32([np.nan, 1])}, "in.safetensors")
    fpjit("sweep", "in.safetensors", *FEW, "--also", "bad", "--budget", 6, "--plan", "plan.json",
          "--out", "all.json")  # fmt: skip
    plan = json.loads(Path("plan.json").read_text())
    assert plan["tensors"]["a.weight"] != plan["tensors"]["b.weight"]
    quantize = ("quantize", "in.safetensors", "out.safetensors", "--plan")
    Path("edited.json").write_text(json.dumps(plan, indent=4), encoding="utf-8-sig", newline="\r\n")
    for name in ("plan.json", "all.json", "edited.json"):
        done = fpjit.json(*quantize, name)
        specs = {t["name"]: t["spec"] for t in done["tensors"] if t["quantized"]}
        assert specs | {"bad": None} == plan["tensors"]
        assert done["total"]["bits_per_value"] == pytest.approx(plan["total"]["bits_per_value"])
        assert done["total"]["sqnr_db"] == pytest.approx(plan["total"]["sqnr_db"])
    assert done["total"]["bits_per_value"] <= 6
    rest = {
        t["name"]: t.get("spec")
        for t in fpjit.json(*quantize, "plan.json", "--to", "f16", "--also", "*")["tensors"]
    }
    assert (rest["a.bias"], rest["bad"]) == ("f16", None)
    assert plan["tensors"]["a.weight"] in fpjit(*quantize, "plan.json").stdout


def test_a_sharded_plan_serves_one_shard(fpjit, model):
    folder = shard(model)
    fpjit("sweep", folder, *FEW, "--budget", 6, "--plan", "plan.json")
    done = fpjit(
        "quantize",
        folder / "model-00001-of-00002.safetensors",
        "o.safetensors",
        "--plan",
        "plan.json",
    )
    assert "of the plan's 2 tensors" in done.stderr


@pytest.mark.parametrize(
    ("plan", "saying"),
    [
        ({"fpjit_plan": 1, "tensors": {"c.weight": "e4m3"}}, "names 'c.weight'"),
        ({"fpjit_plan": 1, "tensors": {"a.weight": "e9m9"}}, "tensor 'a.weight'"),
        ({"fpjit_plan": 1, "tensors": {"a.weight": 0}}, "needs a spec"),
        ({"fpjit_plan": 1, "tensors": {"ids": "e4m3"}}, "which is I64"),
        ({"fpjit_plan": 3, "tensors": {}}, "newer fpjit"),
        ({"tensors": []}, "not a plan"),
        ({"fpjit_plan": "1", "tensors": {}}, 'no number under "fpjit_plan"'),
        ({"fpjit_plan": 1.0, "tensors": []}, 'no object under "tensors"'),
    ],
)
def test_a_wrong_plan_writes_nothing(fpjit, model, plan, saying):
    Path("plan.json").write_text(json.dumps(plan))
    fpjit.fails(
        "quantize", "in.safetensors", "out.safetensors", "--plan", "plan.json", saying=saying
    )


def test_a_budget_that_cannot_be_met_keeps_the_figures(fpjit, model):
    done = fpjit(
        "sweep",
        "in.safetensors",
        *FEW,
        "--budget",
        3,
        "--plan",
        "p.json",
        "--out",
        "o.csv",
        status=1,
    )
    assert "cheapest plan takes 4.2" in done.stderr and "SQNR" in done.stdout
    assert Path("o.csv").exists() and not Path("p.json").exists()


@pytest.mark.parametrize(
    ("words", "saying", "status"),
    [
        (["--plan", "p.json"], "needs --budget", 2),
        (["--budget", "-1"], "positive number", 2),
        (["--out", "o.txt"], ".json or .csv", 2),
        (["--plot", "in.safetensors"], "ends in .svg", 2),
        (["--budget", "5", "--plan", "p.json", "--out", "./p.json"], "both name", 2),
        (["--out", "nowhere/o.csv"], "cannot create", 1),
        (["--tensors", "c.*"], "matches no tensor", 1),
        (["--spec", "e4m3", "--block", "32"], "does not change the specs that you name", 1),
        (["--kinds", "int", "--exponent", "2"], "only floats have an exponent", 1),
        (["--bits", "four"], "numbers and ranges", 1),
    ],
)
def test_mistakes_come_before_the_work(fpjit, model, words, saying, status):
    environment = os.environ | {"FPJIT_LOG": "1"}
    done = fpjit("sweep", "in.safetensors", *words, status=status, env=environment)
    assert saying in done.stderr and "compiled" not in done.stderr and "hit" not in done.stderr


def test_names_stay_text(fpjit, normal):
    # The table names only the tensors that it leaves out.
    save_file(
        {name: normal(32) for name in HOSTILE} | {"".join(HOSTILE): np.float32([np.nan])},
        "<&>.safetensors",
    )
    outputs = ("--out", "o.json", "--out", "o.csv", "--plot", "o.svg", "--plan", "p.json")
    shown = fpjit("sweep", "<&>.safetensors", *FEW, "--budget", 7, *outputs).stdout
    assert "\x1b" not in shown and "\u202e" not in shown and "red\\x1b[31m\\x0a," in shown
    assert {t["name"] for t in json.loads(Path("o.json").read_text())["tensors"]} > set(HOSTILE)
    with open("o.csv", newline="", encoding="utf-8") as file:
        cells = {row["tensor"] for row in csv.DictReader(file) if row["row"] == "tensor"}
    assert cells == {f"'{name}" for name in HOSTILE[:3]} | set(HOSTILE[3:])
    assert "Error against bits: <&>.safetensors" in ElementTree.parse("o.svg").getroot().itertext()
    done = fpjit.json("quantize", "<&>.safetensors", "o.safetensors", "--plan", "p.json")
    assert {t["name"] for t in done["tensors"] if t["quantized"]} == set(HOSTILE)
    for name in HOSTILE:
        fpjit("info", "e2m1", "--plot", "f.svg", "--over", "<&>.safetensors", "--tensor", name)
        picture = ElementTree.parse("f.svg").getroot()
        assert any(text.startswith(name[:2]) for text in picture.itertext())
        assert {e.tag.partition("}")[2] for e in picture.iter()} <= {
            "svg",
            "rect",
            "text",
            "path",
            "g",
        }


def test_a_plan_is_summed_up_by_spec_and_the_table_says_what_it_is(fpjit, normal):
    save_file(
        {f"{i}.fc.weight": normal(8, 32) * 100 ** (i % 2) for i in range(40)}, "m.safetensors"
    )
    specs = ("--spec", "int4:block=32", "--spec", "int8:block=32")
    shown = fpjit("sweep", "m.safetensors", *specs, "--budget", 7).stdout
    rows = shown.partition("tensors  spec\n")[2].partition("\n\n")[0].splitlines()
    assert [row.split()[-2:] for row in rows] == [
        ["20", "int4:block=32"],
        ["20", "int8:block=32"],
        ["40", "total"],
    ]
    assert "a quick look at the weights. `fpjit rank`" in shown


def test_the_picture_has_a_dot_for_each_candidate_and_labels_the_front(fpjit, model):
    report = fpjit.json(
        "sweep", "in.safetensors", "--bits", "4,8", "--block", 32, "--plot", "o.svg"
    )
    picture = ElementTree.parse("o.svg").getroot()
    dots = {dot[0].text: dot for dot in picture.findall("{*}circle")}
    labels = {text.text for text in picture.findall("{*}text")}
    rows = report["candidates"]
    assert all((row["spec"] in labels) == row["on_front"] for row in rows)
    for key, axis in (("bits_per_value", "cx"), ("sqnr_db", "cy")):
        places = [float(dots[row["spec"]].get(axis)) for row in rows]
        assert np.corrcoef([row[key] for row in rows], places)[0, 1] > 0.9999


@pytest.mark.parametrize(
    "spec", ["e2m1", "nf4", "int8:block=row", "e8m0", "f32", "e5m2:round=stochastic"]
)
def test_any_format_can_be_drawn(fpjit, normal, spec):
    np.save("x.npy", normal(8, 64))
    assert "bits per value" in fpjit("info", spec, "--plot", "f.svg", "--over", "x.npy").stdout
    paths = [path.get("d") for path in ElementTree.parse("f.svg").findall("{*}path")]
    assert not any("nan" in d or "inf" in d for d in paths)
    if spec == "e2m1":
        assert paths[-1].count("M") == 7


def test_what_info_cannot_draw(fpjit, model):
    plot = ("info", "e4m3", "--plot", "f.svg", "--over", "in.safetensors")
    fpjit.fails(*plot, saying="choose one with --tensor")
    fpjit.fails(*plot, "--tensor", "ids", saying="not real numbers")
    fpjit.fails("info", "e4m3", "--over", "in.safetensors", saying="needs --plot", status=2)
    fpjit.fails("info", "f64", "--plot", "f.svg", saying="none to draw")
    fpjit(*plot, "--tensor", "none")


def test_a_terminal_sees_progress(fpjit, model):
    ours, theirs = pty.openpty()
    subprocess.run(
        [fpjit.path, "sweep", "in.safetensors", *FEW], stdout=subprocess.DEVNULL, stderr=theirs
    )
    os.close(theirs)
    shown = b""
    # One read may give only a part. After the last, a terminal whose other end is closed fails.
    with contextlib.suppress(OSError):
        while part := os.read(ours, 4096):
            shown += part
    os.close(ours)
    assert b"sweep: 0%" in shown and shown.count(b"sweep: ") > 1 and shown.endswith(b"\r\033[K")


def test_memory_does_not_grow_with_the_checkpoint(fpjit, normal):
    x, peaks = normal(256, 1024), []
    for count in (1, 10, 100):
        padding = {f"{i}{'.' * 1000}": x[0] for i in range(200)}
        save_file({str(i): x for i in range(count)} | padding, "in.safetensors")
        peaks.append(fpjit.peak_kilobytes("sweep", "in.safetensors", *FEW))
    assert peaks[2] < peaks[1] + 10_000
