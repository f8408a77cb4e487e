"""llm-compressor's GPTQ with its default settings. It runs in an environment of its own."""

import sys
import time
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from torch.utils.data import DataLoader

PRESETS = {"nvfp4": ("NVFP4A16", 16), "int4:block=32,scale=f16": ("W4A16", 32)}


def main(name: str, spec: str, folder: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    preset, block = PRESETS[spec]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = block
    recipe = GPTQModifier(config_groups={"layers": scheme}, ignore=["lm_head"])
    windows = torch.load(Path(folder, "windows.pt"))
    batches = DataLoader([{"input_ids": window} for window in windows])
    start = time.perf_counter()
    oneshot(model=model, dataset=batches, recipe=recipe, num_calibration_samples=len(windows))
    seconds = time.perf_counter() - start
    weights = {key: x for key, x in model.state_dict().items() if key.endswith("proj.weight")}
    torch.save({"weights": weights, "seconds": seconds}, Path(folder, "found.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
