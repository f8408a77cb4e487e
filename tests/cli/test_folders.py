"""Which files of a folder are the model."""

import json
from pathlib import Path

import numpy as np
import pytest
from oracles import INDEX
from safetensors.numpy import load_file, save_file

ONE, TWO = "model-00001-of-00002", "model-00002-of-00002"


def folder_of(*stems, indexed=()):
    """Each file holds one tensor, which has the file's name."""
    Path("model").mkdir()
    for stem in stems:
        save_file({stem: np.float32([1])}, f"model/{stem}.safetensors")
    if indexed:
        homes = {stem: f"{stem}.safetensors" for stem in indexed}
        Path("model", INDEX).write_text(json.dumps({"weight_map": homes}))
    return "model"


@pytest.mark.parametrize(
    ("chosen", "others", "indexed"),
    [
        (["model"], [], [ONE, TWO]),
        (["model"], [ONE, TWO], [ONE, TWO]),
        (["model"], ["consolidated", "model.fp16", "adapter_model"], []),
        (["diffusion_pytorch_model"], ["diffusion_pytorch_model.fp16"], []),
        ([ONE, TWO], ["consolidated", "model-00001-of-00003"], [ONE, TWO]),
        ([ONE, TWO], ["consolidated", "adapter_model", "model.fp16-00001-of-00001"], []),
        (["part-0-of-2", "part-1-of-2"], [], []),
        (["best-of-16"], [], []),
        (["weights"], ["adapter_model"], []),
        (["adapter_model"], [], []),
    ],
)
def test_the_model_is_what_transformers_would_load(fpjit, chosen, others, indexed):
    fpjit("dequantize", folder_of(*chosen, *others, indexed=indexed), "out.safetensors")
    assert sorted(load_file("out.safetensors")) == chosen


@pytest.mark.parametrize(
    ("stems", "saying"),
    [
        ([ONE, "adapter_model"], "one of 2 shards, but the directory has only 1"),
        ([ONE, "consolidated"], "one of 2 shards"),
        ([ONE, "model-00002-of-00003"], "could be the model"),
        (["consolidated", "model.fp16"], "both consolidated.safetensors and model.fp16"),
    ],
)
def test_a_folder_with_no_one_whole_model_is_refused(fpjit, stems, saying):
    fpjit.fails("dequantize", folder_of(*stems), "out.safetensors", saying=saying)
