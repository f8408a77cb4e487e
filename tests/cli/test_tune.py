import json
import os
import pty
import re
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import save_file

PRODUCT = ("tune", "24x96x160", "--a", "f32", "--b", "f16.T")
EMPTY_TABLE = "fpjit-tuning 1\n"


@pytest.fixture(autouse=True)
def no_winners(fpjit, scratch):
    fpjit("tune", "--clear")
    yield
    fpjit("tune", "--clear")


@pytest.fixture
def run(fpjit, normal, monkeypatch):
    """Runs the same product as a program, and gives its code's digest and its result."""
    np.save("x.npy", normal(24, 160))
    np.save("w.npy", normal(96, 160).astype(np.float16))
    Path("p.fpir").write_text("%x = input f32\n%w = input f16\n%y = gemm %x, %w.T\noutput %y\n")

    def call(*options):
        words = ("run", "p.fpir", "x=x.npy", "w=w.npy", "y=y.npy", *options)
        log = fpjit(*words, env=os.environ | {"FPJIT_LOG": "1"}).stderr
        return re.findall("[0-9a-f]{32}", log), Path("y.npy").read_bytes()

    return call


def search(fpjit, *words, budget=0.3):
    """With as much time as this machine needs to compare two schedules."""
    candidates = fpjit.json(*words, "--budget", budget)["candidates"]
    assert budget < 100
    return candidates if len(candidates) > 1 else search(fpjit, *words, budget=2 * budget)


def listed(fpjit, *words):
    return fpjit(*words, "--list").stdout.splitlines()


def exported(fpjit):
    return fpjit("tune", "--export", "-").stdout


def table_with(fpjit, schedule):
    search(fpjit, *PRODUCT)
    table = f"{exported(fpjit).partition(' schedule=')[0]} schedule={schedule}\n"
    fpjit("tune", "--clear")
    return table


def test_the_report_ranks_the_candidates_and_the_winner_is_kept(fpjit):
    candidates, legal = search(fpjit, *PRODUCT, "--export", "table.txt"), listed(fpjit, *PRODUCT)
    assert fpjit.json(*PRODUCT, "--list")["schedules"] == legal
    assert [c["winner"] for c in candidates] == [True] + [False] * (len(candidates) - 1)
    assert [c["schedule"] for c in candidates if c["heuristic"]] == legal[:1]
    assert sorted(candidates, key=lambda c: c["seconds"]) == candidates
    assert all(c["tie"] == (c["seconds"] == candidates[0]["seconds"]) for c in candidates[1:])
    for c in candidates:
        assert c["schedule"] in legal and c["failure"] is None
        assert c["gflops"] == pytest.approx(2e-9 * 24 * 96 * 160 / c["seconds"])
    fpjit("cache", "clear")
    assert exported(fpjit) == Path("table.txt").read_text()
    assert exported(fpjit).endswith(f" schedule={candidates[0]['schedule']}\n")


def test_the_report_for_people(fpjit):
    done = fpjit(*PRODUCT, "--budget=0.3")
    summary, table = done.stdout.split("\n\n")
    topics = [line.split()[0] for line in summary.splitlines()]
    assert topics == ["gain", "limit", "tried", "arithmetic"] and "f32 multiply-adds" in summary
    heading, winner, *others = table.splitlines()
    assert heading.split() == ["ms", "GFLOP/s", "schedule"]
    assert done.stderr == "" if others else "nothing was recorded" in done.stderr
    milliseconds, gflops, schedule, note = winner.split()[:4]
    assert float(milliseconds) > 0 and float(gflops) >= 0 and note.startswith("(winner")
    assert schedule in listed(fpjit, *PRODUCT)


def test_the_report_has_the_gain_the_limit_and_a_picture(fpjit):
    report = fpjit.json(*PRODUCT, "--budget=3", "--plot=tiles.svg")
    least, most = report["gain_interval"]
    assert 0 < least <= report["gain"] <= most and report["share_of_limit"] > 0
    assert report["candidates"][0]["heuristic"] or least > 1
    assert report["tried"] == len(report["candidates"])
    assert report["legal"] == len(listed(fpjit, *PRODUCT))
    dots = ElementTree.parse("tiles.svg").findall(".//{*}circle/{*}title")
    assert {dot.text for dot in dots} == {c["schedule"] for c in report["candidates"]}
    fpjit.fails(*PRODUCT, "--plot=tiles.png", saying=".svg", status=2)
    fpjit.fails(*PRODUCT, "--plot=t.svg", "--list", saying="--list", status=2)


def fields_of(table):
    return [dict(field.split("=", 1) for field in line.split()) for line in table.splitlines()[1:]]


@pytest.mark.parametrize("b", ["mxfp4.T", "int4:block=32x1"])
def test_prepacked_weights_are_tuned_as_such(fpjit, b):
    search(fpjit, "tune", "1x96x160", "--a=f32", f"--b={b}", "--prepacked")
    assert [entry["b_along"] for entry in fields_of(exported(fpjit))] == ["k,prepacked"]


def test_all_shapes_of_a_checkpoint_are_tuned(fpjit, normal):
    shapes = {"q": (64, 64), "k": (60, 64), "up": (256, 64)}
    tensors = {f"layers.0.{name}.weight": normal(*shape) for name, shape in shapes.items()}
    save_file(tensors | {"embed.weight": normal(512, 64)}, "model.safetensors")
    fpjit("quantize", "model.safetensors", "small.safetensors", "--to=q4_0")
    report = fpjit.json("tune", "small.safetensors", "--rows=1,8", "--budget=6")["products"]
    assert sorted((p["shape"][0], p["shape"][1] > 64) for p in report) == [
        (m, is_wide) for m in (1, 8) for is_wide in (False, True)
    ]
    entries = fields_of(exported(fpjit))
    assert len(entries) == sum(p["recorded"] for p in report) > 0
    assert all(e["b"].startswith("q4_0@") and e["b_along"] == "k,prepacked" for e in entries)

    shown = fpjit("tune", "model.safetensors", "--b=nf4", "--budget=0.2").stdout
    assert "for 2 tensors" in shown and "1x256x64 on " in shown
    fpjit.fails("tune", "model.safetensors", "--rows=1,", saying="--rows", status=2)
    fpjit.fails("tune", "model.safetensors", "--list", saying="MxNxK", status=2)
    fpjit.fails(*PRODUCT, "--rows=1", saying="needs a checkpoint", status=2)


def test_a_search_with_no_time_says_that_it_recorded_nothing(fpjit):
    assert "nothing was recorded" in fpjit(*PRODUCT, "--budget=1e-9").stderr
    assert fpjit.json(*PRODUCT, "--budget=1e-9")["recorded"] is False
    assert exported(fpjit) == EMPTY_TABLE


def test_a_wrong_table_clears_nothing(fpjit):
    table = table_with(fpjit, listed(fpjit, *PRODUCT)[-1])
    fpjit("tune", "--import", "-", input=table)
    fpjit("tune", "--clear", "--import", "-", input="nonsense", status=1)
    assert exported(fpjit) == table


def test_each_option_reaches_the_entry(fpjit):
    options = ("--a=bf16.T", "--b=mxfp4", "--quantize-a=e4m3", "--to=nvfp4")
    search(fpjit, "tune", "8X32x64", *options, "--acc", "bf16:round=zero", "--promote=32")
    fields = dict(field.split("=", 1) for field in exported(fpjit).splitlines()[1].split())
    assert (fields["a"], fields["a_along"], fields["b_along"]) == ("e4m3", "m", "n")
    assert (fields["acc"], fields["promote"]) == ("bf16:round=zero", "32")
    assert fields["b"].startswith("e2m1:block=32") and fields["shape"] == "8x32x64"


def test_run_follows_the_table_and_a_pinned_schedule(fpjit, run):
    first, *_, last = listed(fpjit, *PRODUCT)
    Path("table.txt").write_text(table_with(fpjit, last))
    heuristic, pinned = run(), run("--schedule", last)
    assert heuristic[0] != pinned[0] and heuristic[1] == pinned[1]
    assert fpjit("tune", "--import", "table.txt").stdout == "imported 1 entry\n"
    assert (run(), run("--schedule", first)) == (pinned, heuristic)
    assert fpjit.json("tune", "--clear") == {"cleared": True}
    assert (run(), exported(fpjit)) == (heuristic, EMPTY_TABLE)
    sources = {fpjit("emit", "p.fpir", "--schedule", text).stdout for text in (first, last)}
    assert len(sources) == 2


def test_an_illegal_schedule_names_the_limit(fpjit, run):
    schedule = listed(fpjit, *PRODUCT)[0].partition(":")[0] + ":tile=1000x16"
    for words in (PRODUCT, ("emit", "p.fpir"), ("run", "p.fpir", "x=x.npy", "w=w.npy", "y=y.npy")):
        fpjit.fails(*words, "--schedule", schedule, saying="rows, not 1000")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_timing_one_schedule_records_nothing(fpjit, device):
    words = ("tune", "8x16x32", "--a=int8", "--b=nvfp4.T", "--to=mxfp8", "--device", device)
    last = listed(fpjit, *words)[-1]
    report = fpjit.json(*words, "--schedule", last)
    assert report["schedule"] == last
    assert report["gflops"] == pytest.approx(2e-9 * 8 * 16 * 32 / report["seconds"])
    skeleton = last.partition(":")[0]
    assert f" GFLOP/s: {skeleton}" in fpjit(*words, "--schedule", skeleton).stdout
    assert exported(fpjit) == EMPTY_TABLE


def test_a_search_on_a_gpu(fpjit):
    words = ("tune", "16x16x32", "--a=bf16", "--b=e4m3.T", "--device=cuda")
    winner = fpjit.json(*words, "--budget=0.2")["candidates"][0]
    assert winner["winner"] and winner["schedule"] in listed(fpjit, *words)
    assert winner["schedule"] not in listed(fpjit, *words[:-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_table_saved_on_windows(fpjit, encoding):
    table = table_with(fpjit, listed(fpjit, *PRODUCT)[-1])
    Path("table.txt").write_text(f"# café\n{table}\n", encoding=encoding, newline="\r\n")
    assert fpjit("tune", "--import", "table.txt", "--export", "-").stdout == table


def test_a_table_with_a_mistake_changes_nothing(fpjit):
    table = table_with(fpjit, listed(fpjit, *PRODUCT)[-1])
    fpjit.fails("tune", "--import", "-", input=table + "nonsense\n", saying="line 3")
    assert exported(fpjit) == EMPTY_TABLE
    report = fpjit("tune", "--import=-", "--json", input=table).stdout
    assert json.loads(report) == {"imported": 1}
    fpjit.fails("tune", "--clear", "--import", "missing.txt", saying="missing.txt: No such file")
    assert exported(fpjit) == table


def test_a_search_that_could_keep_nothing_is_refused(fpjit):
    Path("file").touch()
    no_cache = os.environ | {"FPJIT_CACHE_DIR": "file/cache"}
    fpjit.fails(*PRODUCT, env=no_cache, saying="no winner could be kept")
    assert fpjit(*PRODUCT, "--list", env=no_cache).stdout.splitlines() == listed(fpjit, *PRODUCT)


def test_progress_shows_on_a_terminal_and_ctrl_c_keeps_the_best_so_far(fpjit):
    terminal, errors = pty.openpty()
    words = [fpjit.path, "tune", "512x512x512", "--a=f32", "--b=e4m3.T", "--budget=100"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, text=True) as child:
        os.close(errors)
        shown = b""
        while shown.count(b"%") < 3:
            shown += os.read(terminal, 1000)
        child.send_signal(signal.SIGINT)
        printed, _ = child.communicate(timeout=300)
    shown += os.read(terminal, 10000)
    os.close(terminal)
    assert child.returncode == 0 and b"tune: " in shown and b"interrupted" in shown
    assert exported(fpjit).rpartition(" schedule=")[2].strip() in printed.splitlines()[6]


@pytest.mark.parametrize(
    ("words", "saying", "status"),
    [
        (["tune"], "needs MxNxK, or one of", 2),
        (["tune", "--a=f32"], "--a needs the sizes", 2),
        (["tune", "4x4x4", "--a=f32"], "--b SPEC", 2),
        *[
            (["tune", sizes, *PRODUCT[2:]], "three positive sizes", 2)
            for sizes in ("4x4", "4x4x4x4", "4x0x4", "4x-4x4", "4,4,4", "4x4x" + "9" * 20)
        ],
        (["tune", "999999999999x4x999999999999", *PRODUCT[2:]], "is too large", 1),
        (["tune", "4x4x4", "--a=f32", "--b=e9m9.T"], "--b: ", 1),
        (["tune", "4x4x6", "--a=f32:rotate=4", "--b=f32"], "does not divide", 1),
        *[
            ([*PRODUCT, "--budget", budget], "positive number of seconds", 2)
            for budget in ("0", "-1", "inf", "nan", "10s")
        ],
        ([*PRODUCT, "--acc=h200"], "h100-fp8", 1),
        ([*PRODUCT, "--promote=32"], "promote", 1),
        ([*PRODUCT, "--acc=bf16", "--promote=0"], "--promote must be from 1", 2),
        ([*PRODUCT, "--list", "--budget=1"], "not both", 2),
        ([*PRODUCT, "--export=-"], "export to a file", 2),
        (["tune", "--export=missing/table.txt"], "cannot create", 1),
    ],
)
def test_refuses(fpjit, words, saying, status):
    fpjit.fails(*words, saying=saying, status=status)
