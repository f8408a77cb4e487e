"""A model's folder as the output."""

import json
import os
import resource
import stat
from pathlib import Path

import numpy as np
import pytest
from oracles import INDEX, limit
from safetensors import safe_open
from safetensors.numpy import load_file
from samples import write_folder

COMPRESSED = ("--layout", "compressed-tensors")
CONFIG = """{
\t"quantization": null, "limit": [0.0, Infinity], "eps": 1e-05, "note": "é \\" }, NaN",
\t"text_config": {"quantization_config": {}, "torch_dtype": "bfloat16"}
}"""


@pytest.fixture
def tensors(normal):
    names = ("q_proj", "k_proj", "v_proj", "o_proj")
    found = {f"l.0.{name}.weight": normal(8, 96) * 3**i for i, name in enumerate(names)}
    found |= {"embed.weight": normal(9, 96), "norm.weight": normal(96)}
    write_folder({}, found)
    return found


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def values_in(fpjit, path):
    fpjit("dequantize", path, "decoded.safetensors")
    return load_file("decoded.safetensors")


@pytest.mark.parametrize("layout", ["fpjit", "compressed-tensors"])
def test_shards_hold_what_one_file_would(fpjit, tensors, layout):
    fpjit("quantize", "in", "one.safetensors", "--to=mxfp4")
    fpjit("quantize", "in", "out", "--to=mxfp4", "--layout", layout, "--shard-size=0.001")
    np.testing.assert_equal(values_in(fpjit, "out"), values_in(fpjit, "one.safetensors"))
    homes = json.loads(Path("out", INDEX).read_text())["weight_map"]
    assert files_in("out") == {*homes.values(), INDEX, "config.json"} and len({*homes.values()}) > 2
    for home in {*homes.values()}:
        with safe_open(f"out/{home}", "np") as file:
            assert {*file.keys()} == {name for name in homes if homes[name] == home}
            assert file.metadata()["format"] == "pt"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_config_keeps_its_text(fpjit, tensors, mark):
    Path("in/config.json").write_text(mark + CONFIG.replace("\n", "\r\n"))
    fpjit("quantize", "in", "out/", "--to=mxfp4", "--activations=mxfp8")
    text = Path("out/config.json").read_text()
    assert '"limit": [0.0, Infinity], "eps": 1e-05, "note": "é \\" }, NaN"' in text
    assert json.loads(text)["quantization_config"] == {
        "quant_method": "fpjit",
        "version": 2,
        "activations": "e4m3:block=32,scale=e8m0",
    }
    fpjit("dequantize", "out", "floats/", "--to=f16")
    config = json.loads(Path("floats/config.json").read_text())
    assert config.keys() == {"limit", "eps", "note", "text_config"}
    assert config["text_config"] == {"torch_dtype": "float16"}


def test_the_other_files_come_along_but_no_other_weights(fpjit, tensors):
    copied = {"tokenizer.json", "empty", "templates/a.jinja", "2_Dense/model.safetensors", "key"}
    for name in (*copied, ".env", ".git/config", "pytorch_model.bin", "onnx/model.onnx"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text("" if name == "empty" else name)
    Path("in/key").chmod(0o600)
    Path("blob").write_text("merges")
    Path("in/merges.txt").symlink_to("../blob")
    Path("in/loop").symlink_to(".")
    done = fpjit("quantize", "in", "in/small/", "--to=mxfp4")
    assert "not copied: loop/, onnx/, pytorch_model.bin\n" in done.stderr
    assert files_in("in/small") == copied | {"merges.txt", "config.json", "model.safetensors"}
    assert Path("in/small/merges.txt").read_text() == "merges"
    assert not Path("in/small/merges.txt").is_symlink()
    assert stat.S_IMODE(os.stat("in/small/key").st_mode) == 0o600


def test_a_file_with_no_config_brings_nothing_along(fpjit, tensors):
    Path("in/config.json").rename("in/diary.txt")
    fpjit("quantize", "in/model.safetensors", "out/", "--to=mxfp4")
    assert files_in("out") == {"config.json", "model.safetensors"}


def test_it_appears_whole_or_not_at_all(fpjit, tensors):
    words = "quantize", "in", "out/", "--to=mxfp4"
    Path("in/tokenizer.json").write_bytes(bytes(100_000))
    fpjit.fails(*words, saying="too large", preexec_fn=limit(resource.RLIMIT_FSIZE, 50_000))
    assert os.listdir() == ["in"]
    os.mkdir("out", 0o700)
    fpjit(*words)
    assert stat.S_IMODE(os.stat("out").st_mode) == 0o700 and len(os.listdir()) == 2
    fpjit.fails(*words, saying="is not empty")
    fpjit.fails("quantize", "in", "in", "--to=mxfp4", saying="is not empty")
    fpjit.fails("quantize", "in", "no/out/", "--to=mxfp4", saying="No such file")


def test_layers_that_servers_fuse_share_a_power_of_two(fpjit, tensors):
    done = fpjit.json("quantize", "in", "out", "--to=nvfp4", *COMPRESSED)
    with safe_open("out/model.safetensors", "np") as file:
        q, k, v, o = (file.get_tensor(f"l.0.{x}_proj.weight_global_scale").item() for x in "qkvo")
    assert q == k == v != o and np.log2(q) % 1 == 0
    assert 224 < np.abs(tensors["l.0.v_proj.weight"]).max() / 6 * v <= 448
    values = values_in(fpjit, "out")
    for t in (t for t in done["tensors"] if t["quantized"]):
        error = np.abs(values[t["name"]] - tensors[t["name"]]).max()
        assert t["sqnr_db"] > 19 and t["largest_error"] == pytest.approx(error)

    scaled = {name: x / np.abs(x).max() * 21 * 2**i for i, (name, x) in enumerate(tensors.items())}
    write_folder({}, scaled)
    fpjit("quantize", "in", "own/", "--to=nvfp4")
    fpjit.fails("convert", "own", "again", *COMPRESSED, saying="both need one tensor scale")


@pytest.mark.parametrize(
    ("spec", "nearest"),
    [
        ("int4:block=128", "int4:block=32,scale=bf16"),
        ("uint3:block=16x16,zeros=yes", "uint3:block=32,scale=bf16,zeros=yes"),
        ("e5m2:block=row", "e4m3:block=row"),
        ("mxfp8_e5m2", "mxfp8"),
        ("mxfp6_e3m2", "mxfp6"),
        ("mxfp4:rotate=32", "mxfp4"),
        ("if4", "nvfp4"),
        ("q3_k", "int3:block=32,scale=bf16"),
    ],
)
def test_a_spec_that_the_layout_lacks_is_refused_with_the_nearest(fpjit, tensors, spec, nearest):
    words = "quantize", "in", "out", "--to", spec, *COMPRESSED
    fpjit.fails(*words, saying=f" is {nearest}. --fallback")
    fpjit(*words, "--fallback", nearest)
    fpjit("quantize", "in", "q.safetensors", "--to", nearest.replace("nvfp4", "bf16"))
    wanted, found = values_in(fpjit, "q.safetensors"), values_in(fpjit, "out")
    assert nearest == "nvfp4" or all(np.array_equal(found[name], wanted[name]) for name in wanted)


def test_a_plan_becomes_several_groups(fpjit, tensors):
    plan = {"l.0.o_proj.weight": "int8:block=row,scale=e5m3", "l.0.k_proj.weight": None}
    Path("plan.json").write_text(json.dumps({"fpjit_plan": 2, "tensors": plan}))
    words = "--plan=plan.json", "--to=int4:block=32,zeros=yes"
    fpjit("quantize", "in", "out", *words, *COMPRESSED)
    fpjit("quantize", "in", "q.safetensors", *words)
    np.testing.assert_equal(values_in(fpjit, "out"), values_in(fpjit, "q.safetensors"))
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    targets = sorted(group["targets"] for group in config["config_groups"].values())
    assert targets == [["Linear"], ["l.0.o_proj"]] and "l.0.k_proj" in config["ignore"]


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (("out", "--layout=awq"), "but not 'awq'"),
        (("out.safetensors", *COMPRESSED), "and so a folder"),
        (("out", "--layout=gguf"), "ends in .gguf"),
        (("out.gguf",), "from another GGUF file"),
        (("out.safetensors", "--shard-size=1"), "only a folder"),
        (("out", *COMPRESSED, "--also=embed*"), "this is an embedding"),
    ],
)
def test_what_cannot_be_written_is_refused(fpjit, tensors, words, saying):
    fpjit.fails("quantize", "in", *words, "--to=mxfp4", saying=saying)
