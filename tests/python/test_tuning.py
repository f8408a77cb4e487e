import os
import pickle
import pty
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from helpers import assert_same, run_python

import fpjit

M, N, K = 24, 96, 160
LINEAR = "%x = input f32\n%w = input mxfp4\n%y = gemm %x, %w.T\noutput %y"
TWO_LAYERS = LINEAR.replace("output %y", "%z = gemm %y, %w\noutput %z")


@pytest.fixture(autouse=True)
def no_winners():
    fpjit.clear_tuning()
    yield
    fpjit.clear_tuning()


@pytest.fixture
def x(normal):
    return normal(M, K)


@pytest.fixture
def w(normal):
    return fpjit.quantize(normal(N, K), "mxfp4")


def tune(*work, budget=0.3, **options):
    """With as much time as this machine needs to compare two schedules for each product."""
    candidates = fpjit.tune(*work, budget=budget, quiet=True, **options)
    counts = Counter(candidate.product for candidate in candidates)
    if min(counts.values()) > 1:
        return candidates
    assert budget < 100
    return tune(*work, budget=2 * budget, **options)


def tuned_keys():
    return [line.partition(" schedule=")[0] for line in fpjit.export_tuning().splitlines()[1:]]


def table_with_last_schedule(x, w):
    """A table whose winner is surely not the heuristic's."""
    tune(x, w.T)
    last = fpjit.schedules(x, w.T)[-1]
    table = f"{fpjit.export_tuning().partition(' schedule=')[0]} schedule={last}\n"
    fpjit.clear_tuning()
    return table, last


def test_each_way_to_name_the_work_lists_the_same(x, w):
    listed = fpjit.schedules(x, w.T)
    assert len(set(listed)) == len(listed) > 1
    assert listed == fpjit.schedules((M, N, K), np.float32, "mxfp4.T")
    assert listed == fpjit.schedules(LINEAR, {"x": x, "w": (N, K)})
    assert listed == fpjit.schedules(fpjit.compile(LINEAR), {"x": (M, K), "w": w})
    assert listed == fpjit.schedules(x.reshape(2, M // 2, K), w.T)
    batch = fpjit.quantize(np.ones((3, N, K)), "mxfp4")
    assert listed == fpjit.schedules(x, batch.mT)
    assert listed != fpjit.schedules(x, w.T, acc="bf16", promote=32)


def test_no_schedule_changes_a_bit(x, w):
    listed, expected = fpjit.schedules(x, w.T), fpjit.matmul(x, w.T)
    for schedule in listed[:: len(listed) // 4]:
        assert_same(fpjit.matmul(x, w.T, schedule=schedule), expected)
        kernel = pickle.loads(pickle.dumps(fpjit.compile(LINEAR, schedule=schedule)))
        assert kernel.schedules == (schedule,)
        assert_same(kernel(x=x, w=w), expected)
        assert kernel.schedules == (schedule,)


def test_an_illegal_schedule_names_the_limit(x, w):
    schedule = f"{fpjit.schedules(x, w.T)[0].partition(':')[0]}:tile=1000x16"
    with pytest.raises(ValueError, match="at most .* rows, not 1000"):
        fpjit.matmul(x, w.T, schedule=schedule)
    with pytest.raises(ValueError, match="at most .* rows, not 1000"):
        fpjit.compile(LINEAR, schedule=schedule)(x=x, w=w)


def test_tune_prints_and_returns_its_candidates(x, w, capsys):
    before = x.copy(), w.codes.copy()
    candidates = fpjit.tune(x, w.T, budget=1)
    listed, printed = fpjit.schedules(x, w.T), capsys.readouterr()
    assert [c.is_winner for c in candidates] == [True] + [False] * (len(candidates) - 1)
    assert [c for c in candidates if c.is_recorded] == candidates[: len(candidates) > 1]
    assert [c.schedule for c in candidates if c.is_heuristic] == listed[:1]
    assert [c.seconds for c in candidates] == sorted(c.seconds for c in candidates)
    assert printed.out.startswith(candidates[0].summary) and candidates[0].share_of_limit > 0
    for candidate, line in zip(candidates, printed.out.splitlines()[6:], strict=True):
        assert candidate.schedule in listed and candidate.failure is None
        assert candidate.gflops == pytest.approx(2e-9 * M * N * K / candidate.seconds)
        assert candidate.schedule in line and f"{candidate.gflops:.1f}" in line
    assert "winner" in printed.out.splitlines()[6] and printed.err == ""
    assert_same(x, before[0])
    assert_same(w.codes, before[1])


def test_each_way_to_name_the_work_tunes_the_same_entry(x, w):
    for work in [(x, w.T), ((M, N, K), "f32", "mxfp4.T"), (LINEAR, {"x": x, "w": w})]:
        winner = tune(*work)[0]
        assert len(tuned_keys()) == 1
        assert fpjit.export_tuning().endswith(f" schedule={winner.schedule}\n")
    tune((M, N, K), "f32", "mxfp4")
    tune(x, w.T, acc="bf16", promote=32, quantize_a="e4m3", to="nvfp4")
    assert len(tuned_keys()) == 3
    assert any("a=e4m3" in key and "acc=bf16 promote=32" in key for key in tuned_keys())


def test_each_product_of_a_program_gets_a_winner(x, w):
    kernel = fpjit.compile(TWO_LAYERS)
    kernel(x=x, w=w)
    winners = [c for c in tune(kernel, {"x": x, "w": w}) if c.is_winner]
    assert [c.product for c in winners] == [0, 1]
    assert kernel.schedules == tuple(c.schedule for c in winners)
    assert winners[1].schedule in fpjit.schedules(kernel, {"x": x, "w": w}, product=1)


def test_warm_kernels_and_later_processes_follow_the_table(x, w):
    table, last = table_with_last_schedule(x, w)
    kernel = fpjit.compile(LINEAR)
    expected, heuristic = kernel(x=x, w=w), tuple(fpjit.schedules(x, w.T)[:1])
    assert kernel.schedules == heuristic != (last,)

    assert fpjit.import_tuning(table) == 1
    assert fpjit.export_tuning() == table
    assert_same(kernel(x=x, w=w), expected)
    assert kernel.schedules == (last,)
    later = run_python(f"""
import numpy as np, fpjit
kernel = fpjit.compile({LINEAR!r})
kernel(x=np.ones(({M}, {K}), np.float32), w=fpjit.quantize(np.ones(({N}, {K})), "mxfp4"))
print(*kernel.schedules)
""")
    assert later == f"{last}\n"

    fpjit.clear_tuning()
    assert (kernel.schedules, tuned_keys()) == (heuristic, [])


def test_a_table_with_a_mistake_changes_nothing(x, w):
    table, _ = table_with_last_schedule(x, w)
    with pytest.raises(ValueError, match="line 3"):
        fpjit.import_tuning(table + "nonsense\n")
    with pytest.raises(TypeError, match="must be a str"):
        fpjit.import_tuning(table.encode())
    assert tuned_keys() == []


def test_progress_shows_on_a_terminal_and_ctrl_c_keeps_the_best_so_far():
    program = "import fpjit; fpjit.tune((256, 256, 256), 'f32', 'e4m3.T', budget=3600)"
    terminal, errors = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-B", "-c", program], stdout=subprocess.PIPE, stderr=errors, text=True
    ) as child:
        os.close(errors)
        shown = b""
        while b"3 tried" not in shown:
            shown += os.read(terminal, 1000)
        child.send_signal(signal.SIGINT)
        printed, _ = child.communicate(timeout=300)
    os.close(terminal)
    assert child.returncode == -signal.SIGINT and b"tune: 0%" in shown
    winner = printed.splitlines()[6]
    assert "winner" in winner
    assert fpjit.export_tuning().rpartition(" schedule=")[2].strip() in winner


ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("work", "options", "error", "cause"),
    [
        ((), {}, TypeError, "two operands"),
        ((ONES, ONES[:3]), {}, ValueError, "4 is not 3"),
        ((ONES[:0], ONES), {}, ValueError, "no empty product"),
        ((np.ones((0, 4, 4)), ONES), {}, ValueError, "nothing to multiply"),
        ((ONES, ONES), {"budget": 0}, ValueError, "positive number of seconds"),
        ((ONES, ONES), {"budget": float("inf")}, ValueError, "positive number of seconds"),
        ((ONES, ONES), {"acc": "h200"}, ValueError, "h100-fp8"),
        ((ONES, ONES), {"device": "tpu"}, ValueError, "cpu, cuda"),
        (((4, 4), "f32", "f32"), {}, ValueError, r"\(M, N, K\)"),
        (((4, 4, 4), "f32", "e9m9.T"), {}, ValueError, "e9m9"),
        ((LINEAR, ONES), {}, TypeError, "a dict of its inputs"),
        ((LINEAR, {"x": ONES}), {}, TypeError, "inputs are x, w, but those given are x"),
        ((LINEAR, {"x": ONES, "w": (4, 5)}), {}, ValueError, "inner sizes differ"),
        ((LINEAR, {"x": ONES, "w": ONES}), {}, ValueError, "w is f32"),
        ((LINEAR, {"x": ONES, "w": (4, 4)}), {"acc": "bf16"}, TypeError, "single product"),
        (("%x = input f32\noutput %x", {"x": ONES}), {}, ValueError, "nothing to tune"),
    ],
)
def test_refuses(work, options, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.tune(*work, **options)
    assert tuned_keys() == []


def test_the_command_lines_winner_serves_prepacked_weights(tmp_path):
    program = """
import subprocess, sys, numpy as np, fpjit
words = "tune 1x96x160 --a f32 --b mxfp4.T --prepacked --budget 3".split()
subprocess.run([sys.executable, "-m", "fpjit", *words], check=True, capture_output=True)
fpjit.import_tuning(fpjit.export_tuning().partition(" schedule=")[0] + " schedule=wide:tile=3x16")
kernel = fpjit.compile("%x = input f32; %w = input mxfp4:block=32x1; %y = gemm %x, %w; output %y")
w = fpjit.prepack(fpjit.quantize(np.ones((96, 160), np.float32), "mxfp4").T)
kernel(x=np.ones((1, 160), np.float32), w=w)
print(kernel.schedules[0], kernel.arithmetic[0], sep="\\n")
"""
    environment = os.environ | {"FPJIT_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    schedule, arithmetic = printed.splitlines()
    assert schedule.startswith("wide:tile=3x16,") and arithmetic == "f32 multiply-adds"
