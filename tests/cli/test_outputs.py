"""An output is whole or absent, and harms no other file."""

import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from oracles import INDEX, limit, shard, write_zeros
from safetensors.numpy import load_file, save_file

QUANTIZE = ("quantize", "in.safetensors", "q.safetensors", "--to", "mxfp4")


@pytest.fixture
def weights(normal):
    return {"a.weight": normal(4, 32), "b.weight": normal(4, 32)}


def test_the_input_is_never_the_output(fpjit, normal):
    save_file({"x": normal(4)}, "in.safetensors")
    os.symlink("in.safetensors", "soft.safetensors")
    os.link("in.safetensors", "hard.safetensors")
    for name in ("./in.safetensors", "soft.safetensors", "hard.safetensors"):
        fpjit.fails("quantize", "in.safetensors", name, "--to", "e4m3", saying="same file")
        fpjit.fails("dequantize", "in.safetensors", name, saying="same file")
    fpjit.fails("dequantize", "in.safetensors", "missing/x.npy", saying="No such file")
    fpjit.fails("dequantize", "in.safetensors", ".", saying="is not empty")


def test_a_full_disk_leaves_no_partial_output(fpjit):
    write_zeros("in.safetensors", 1, 1024)
    Path("q.safetensors").write_text("the old output")
    fpjit.fails(
        *QUANTIZE, saying="cannot make room", preexec_fn=limit(resource.RLIMIT_FSIZE, 10**5)
    )


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_being_stopped_leaves_no_partial_output(fpjit, tmp_path, how):
    write_zeros("in.safetensors", 64, 2048)
    with subprocess.Popen([fpjit.path, *QUANTIZE]) as running:
        maps = Path(f"/proc/{running.pid}/maps")
        while maps.read_text().count(str(tmp_path)) < 2:
            assert running.poll() is None
            time.sleep(0.002)
        running.send_signal(how)
    assert running.returncode == -how
    assert os.listdir() == ["in.safetensors"]


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("words", [("quantize", "--to=mxfp4"), ("dequantize",)])
def test_no_part_of_the_inputs_checkpoint_is_an_output(fpjit, weights, words, index):
    folder = shard(weights, index=index)
    first, second = sorted(folder.glob("*.safetensors"))
    fpjit.fails(*words, first, second, saying="is a shard of the input's checkpoint")
    for source in (first, folder):
        fpjit.fails(*words, source, folder / "model.safetensors", saying="in place of the input")
    second.unlink()
    fpjit.fails(*words, first, second, saying="is a shard of the input's checkpoint")


def test_shards_with_any_names_are_known_from_their_index(fpjit, weights):
    for name, x in weights.items():
        save_file({name: x}, f"{name}.safetensors")
    homes = {name: f"{name}.safetensors" for name in weights}
    Path("parts.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    fpjit.fails("dequantize", *homes.values(), saying="is a shard of the checkpoint in")


def test_a_neighbour_is_replaced_only_by_its_like(fpjit, weights):
    for name in ("adapter_model", "model", "other"):
        save_file(weights, f"{name}.safetensors")
    quantize = ("quantize", "--to=e4m3", "adapter_model.safetensors")
    fpjit.fails(*quantize, "model.safetensors", saying="the model of that folder")
    fpjit.fails(*quantize, "other.safetensors", saying="a file that fpjit did not quantize")
    for name in ("q", "q", "r"):
        fpjit(*quantize, f"{name}.safetensors")
    dequantize = ("dequantize", "q.safetensors")
    fpjit.fails(*dequantize, "r.safetensors", saying="is a quantized file")
    fpjit.fails(*dequantize, "model.safetensors", saying="the model of that folder")
    fpjit(*dequantize, "other.safetensors")
    Path("copy").mkdir()
    save_file(weights, "copy/model.safetensors")
    fpjit(*dequantize, "copy/model.safetensors")


def test_a_report_replaces_none_of_a_models_json(fpjit, weights):
    folder = shard(weights)
    (folder / "tokenizer.json").write_text('{"model": {}}')
    sweep = ("sweep", folder / "model-00001-of-00002.safetensors", "--spec=mxfp4", "--out")
    fpjit.fails(*sweep, folder / "config.json", saying="the config of the input's checkpoint")
    for name in ("tokenizer.json", INDEX):
        fpjit.fails(*sweep, folder / name, saying="JSON that no sweep wrote")
    for _ in range(2):
        fpjit(*sweep, folder / "report.json")


def test_a_link_is_replaced_and_its_target_is_not(fpjit, weights):
    save_file(weights, "in.safetensors")
    save_file(weights, "blob")
    os.chmod("blob", 0o444)
    os.symlink("blob", "q.safetensors")
    fpjit(*QUANTIZE)
    assert Path("blob").read_bytes() == Path("in.safetensors").read_bytes()
    assert not os.path.islink("q.safetensors") and os.stat("q.safetensors").st_mode & 0o200


def test_a_link_to_a_descriptor_is_no_output(fpjit, weights):
    save_file(weights, "in.safetensors")
    os.symlink("/proc/self/fd/1", "q.safetensors")
    with open("printed", "w") as file:
        done = subprocess.run([fpjit.path, *QUANTIZE], stdout=file, stderr=subprocess.PIPE)
    assert b"ordinary file" in done.stderr and os.path.islink("q.safetensors")


@pytest.mark.parametrize("closed", [(1,), (2,), (0, 1, 2)])
def test_messages_to_a_closed_stream_land_in_no_file(fpjit, closed):
    tensors = {f"layer{i}.weight": np.full((2, 32), 2.0**20, np.float32) for i in range(200)}
    save_file(tensors, "in.safetensors")
    for words in (QUANTIZE, ("dequantize", "q.safetensors", "out.safetensors", "--to=f16")):
        fpjit(*words)
        expected = Path(words[2]).read_bytes()
        fpjit(*words, preexec_fn=lambda: [os.close(stream) for stream in closed])
        assert Path(words[2]).read_bytes() == expected


# As some FUSE mounts do, it refuses a shared mapping of a file. It tells of each sync and rename.
FUSSY_SYSTEM = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

void *mmap(void *at, size_t bytes, int access, int flags, int file, off_t offset)
{
    if (file >= 0 && flags & MAP_SHARED)
        return errno = ENODEV, MAP_FAILED;
    return (void *)syscall(SYS_mmap, at, bytes, access, flags, file, offset);
}

int fsync(int file)
{
    struct stat facts;
    fstat(file, &facts);
    fputs(S_ISDIR(facts.st_mode) ? "directory " : "file ", stderr);
    return syscall(SYS_fsync, file);
}

int rename(const char *from, const char *to)
{
    fputs("rename ", stderr);
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
"""


def test_no_shared_mapping_is_needed_and_the_name_is_synced(fpjit, weights, tmp_path):
    save_file(weights, "in.safetensors")
    fpjit(*QUANTIZE)
    expected = Path("q.safetensors").read_bytes()
    os.remove("q.safetensors")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", "fussy.so"]
    subprocess.run(build, input=FUSSY_SYSTEM, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "fussy.so")}
    assert fpjit(*QUANTIZE, env=environment).stderr == "file rename directory "
    assert Path("q.safetensors").read_bytes() == expected and load_file("q.safetensors")
