"""A scaling state across two processes. Each runs this file as a program."""

import copy
import datetime
import json
import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import fpjit
from fpjit.torch import convert, pack

# The largest magnitude in each process, at each step.
STEPS = [(1, 100), (10, 1), (1, 10000), (math.nan, 1), (1, math.nan), (2, 1), (1, 1), (0, 3)]
MODES = {
    "in time": {"window": 1},
    "warming up": {"window": 2},
    "delayed": {"window": 2, "in_time": False},
}


def tensor_with(amax):
    return torch.tensor([-amax, amax / 3, 0])


def history(state, maxima, as_input=lambda x: x):
    found = []
    for amax in maxima:
        q = state.quantize(as_input(tensor_with(amax)))
        found.append([float(q.scales[0, 0]), state.scale, state.amax.tolist()])
    return found


def train(rank, group):
    torch.manual_seed(1)
    state = fpjit.ScalingState("e4m3", window=2, group=group)
    layer = convert(torch.nn.Linear(3, 2), activations=state, gradients=state)
    layer.load_state_dict(layer.state_dict())
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(layer))
    for maxima in STEPS[:3]:
        model(tensor_with(maxima[rank])).backward(torch.full((2,), 5.0 - rank))
    if rank == 0:  # Evaluation waits for nobody.
        model.module.eval()(tensor_with(7))
    return [role.scaling.amax.tolist() for role in model.module.children()]


def spread_models():
    """Whether sharding keeps the rounding, and whether packed weights can be replicated."""
    torch.manual_seed(1)
    model, x = (
        torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), torch.nn.Linear(8, 2)),
        torch.randn(4, 8),
    )
    expected = convert(model, weights="int2:block=row")(x)
    replicated = torch.nn.parallel.DistributedDataParallel(pack(copy.deepcopy(model)))
    sharded = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    outputs = replicated(x), sharded(x)
    for y in outputs:
        y.sum().backward()
    return [torch.allclose(y, expected, atol=1e-6) for y in outputs]


def error_of(call):
    with pytest.raises(Exception) as caught:
        call()
    return f"{caught.typename}: {caught.value}"


def member(rank, store):
    patience = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
    group, maxima, found = dist.group.WORLD, [step[rank] for step in STEPS], {}
    for mode, options in MODES.items():
        found[mode] = history(fpjit.ScalingState("e4m3", group=group, **options), maxima)
    state = fpjit.ScalingState("e4m3", group=group)
    found["numpy"], found["layer"] = history(state, maxima, np.asarray), train(rank, group)
    found["pickle"], saved = error_of(lambda: pickle.dumps(state)), state.save()
    spread = distribute_tensor(torch.ones(4, 64), init_device_mesh("cpu", (2,)), [Shard(0)])
    found["spread"] = error_of(lambda: fpjit.quantize(spread[:, 32:], "mxfp4"))
    found["models"] = spread_models()
    dist.barrier()
    dist.all_reduce = lambda *_: 1 / 0
    found["failure"] = error_of(lambda: state.quantize(tensor_with(1))), state.save() == saved
    dist.destroy_process_group()
    return found


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    store = tmp_path_factory.mktemp("group") / "store"
    options = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    running = [
        subprocess.Popen([sys.executable, "-B", __file__, str(rank), store], **options)
        for rank in range(2)
    ]
    printed = [process.communicate()[0] for process in running]
    assert [process.returncode for process in running] == [0, 0]
    return [json.loads(text.splitlines()[-1]) for text in printed]


@pytest.mark.parametrize("mode", MODES)
def test_each_process_scales_as_one_would_with_all_the_data(members, mode):
    largest = [math.inf if math.isnan(sum(step)) else max(step) for step in STEPS]
    expected = history(fpjit.ScalingState("e4m3", **MODES[mode]), largest)
    assert [found[mode] for found in members] == [expected, expected]


def test_numpys_arrays_take_part_too(members):
    assert all(found["numpy"] == found["in time"] for found in members)


def test_layers_keep_the_group_through_copies_and_loading(members):
    assert all(found["layer"] == [[10000, 10], [5, 5]] for found in members)


def test_a_model_is_replicated_or_sharded(members):
    assert all(found["models"] == [True, True] for found in members)


def test_the_group_is_never_dropped_in_silence(members):
    assert members[0]["pickle"].startswith("TypeError: a state with a process group cannot be")


def test_a_failed_collective_is_raised_and_changes_nothing(members):
    assert members[0]["failure"] == ["ZeroDivisionError: division by zero", True]


def test_a_view_of_a_dtensor_is_refused(members):
    assert all(found["spread"].startswith("TypeError") for found in members)


def test_only_a_process_group_will_do():
    with pytest.raises(TypeError, match="must be a ProcessGroup of torch.distributed.*not bool"):
        fpjit.ScalingState("e4m3", group=True)


if __name__ == "__main__":
    print(json.dumps(member(int(sys.argv[1]), sys.argv[2])))
