"""The package as a guest: imports, threads and fork."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, run_python

import fpjit


@pytest.fixture
def threads():
    before = fpjit.get_num_threads()
    yield
    fpjit.set_num_threads(before)


@pytest.fixture
def switch_interval():
    before = sys.getswitchinterval()
    yield
    sys.setswitchinterval(before)


def test_needs_only_numpy():
    printed = run_python("""
import pickle, sys, fpjit
q = pickle.loads(pickle.dumps(fpjit.quantize([[1, 2]], "mxfp8")))
fpjit.matmul(q, q.T)
for convert in (q.to_numpy, q.to_torch, lambda: fpjit.dequantize(q, dtype="bf16")):
    try:
        convert()
    except TypeError as error:
        print("import" in str(error))
print("torch" in sys.modules, "ml_dtypes" in sys.modules)
import ml_dtypes
print(fpjit.dequantize(q, dtype="bf16").dtype)
""")
    assert printed.split() == ["True"] * 3 + ["False"] * 2 + ["bfloat16"]


def test_the_thread_count_changes_no_bit(threads, normal):
    x, results = normal(512, 1024), []
    for count in (1, 3):
        fpjit.set_num_threads(count)
        assert fpjit.get_num_threads() == count
        results.append(fpjit.simulate(x, "nvfp4:round=stochastic", seed=1))
    assert_same(*results)
    with pytest.raises(ValueError, match="from 1"):
        fpjit.set_num_threads(0)
    with pytest.raises(TypeError, match="integer"):
        fpjit.set_num_threads(2.0)


def test_warm_calls_follow_the_thread_count():
    printed = run_python("""
import os, numpy as np, fpjit
x, counts = np.ones((1024, 1024), np.float32), []
for threads in (1, 5):
    fpjit.set_num_threads(threads)
    fpjit.quantize(x, "e4m3")
    counts.append(len(os.listdir("/proc/self/task")))
print(counts[1] - counts[0])
""")
    assert int(printed) == 4


@pytest.mark.parametrize("imports", ["torch, fpjit", "fpjit, torch"])
@pytest.mark.parametrize("given", [1, None])
def test_threads_get_the_cores_of_a_process_whose_main_thread_openmp_pins(imports, given):
    cores = set(sorted(os.sched_getaffinity(0))[:given])
    program = f"""
import os
os.sched_setaffinity(0, {cores})
import numpy, {imports}
before = set(os.listdir("/proc/self/task"))
fpjit.quantize(numpy.ones((1024, 1024)), "e4m3")
workers = set(os.listdir("/proc/self/task")) - before
print(fpjit.get_num_threads(), all(os.sched_getaffinity(int(id)) == {cores} for id in workers))
"""
    expected = min(len(cores), fpjit.get_num_threads())
    assert run_python(program, env=os.environ | {"OMP_PROC_BIND": "true"}) == f"{expected} True\n"


def test_threads_share_warm_calls(threads, switch_interval, normal):
    inputs, spec = [normal(4, 64) for _ in range(4)], "mxfp4:round=stochastic"
    expected = [fpjit.simulate(x, spec, seed=seed) for seed, x in enumerate(inputs)]
    sys.setswitchinterval(1e-6)

    def work(seed):
        for step in range(500):
            q = fpjit.quantize(inputs[seed], spec, seed=seed)
            assert_same(fpjit.dequantize(q), expected[seed])
            if step % 50 == 0:
                fpjit.set_num_threads(1 + seed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_the_gil_is_released(switch_interval):
    """With so long an interval, this thread runs again only if the other lets go of the GIL."""
    x, seen = np.ones(2**22, np.float32), threading.Event()
    fpjit.simulate(x, "e4m3", out=x)
    sys.setswitchinterval(1000)

    def work():
        for _ in range(1000):
            fpjit.simulate(x, "e4m3", out=x)
            if seen.is_set():
                return True
        return False

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        seen.set()
        assert running.result()


def test_works_after_fork():
    printed = run_python("""
import multiprocessing, numpy, fpjit
x = numpy.full((512, 1024), 0.3)
fpjit.quantize(x, "e2m1")
with multiprocessing.get_context("fork").Pool(2) as pool:
    for q in pool.starmap(fpjit.quantize, [(x, "e2m1"), (x, "e3m2")]):
        print(fpjit.dequantize(q).max())
""")
    assert printed.split() == ["0.5", "0.3125"]


def test_says_when_there_is_no_gpu():
    program = """
import fpjit
try:
    fpjit.compile("%x = input f32\\noutput %x", device="cuda")
except RuntimeError as error:
    print(error)
"""
    assert "no-driver.so" in run_python(
        program, env=os.environ | {"FPJIT_CUDA_DRIVER": "no-driver.so"}
    )


def test_runs_the_command():
    done = subprocess.run([sys.executable, "-B", "-m", "fpjit", "nothing"], capture_output=True)
    assert done.returncode == 2 and b"nothing" in done.stderr
