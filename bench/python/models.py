"""Rounds public models with `fpjit quantize` and no options, beside a choice made by hand."""

import copy
import pydoc_data.topics
import shutil
import subprocess
import tempfile
from json import loads
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import nn
from transformers.pytorch_utils import Conv1D

import fpjit
from fpjit._c import DIRECTORY

LANGUAGE_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
IMAGE_MODEL = "microsoft/resnet-50"
WINDOWS, TOKENS, IMAGES = 8, 512, 8


def download(name: str) -> Path:
    patterns = ["model.safetensors", "config.json", "tokenizer*", "vocab.json", "merges.txt"]
    return Path(snapshot_download(name, allow_patterns=patterns))


def load(kind: Any, folder: Path) -> Any:
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def through_the_command(kind: Any, folder: Path, spec: str) -> tuple[Any, Any]:
    """The model after `quantize` and `dequantize`, and the report of the first."""
    with tempfile.TemporaryDirectory() as name:
        command, small = DIRECTORY / "fpjit", Path(name, "small.safetensors")
        report = subprocess.check_output(
            [command, "quantize", folder, small, "--to", spec, "--json"]
        )
        subprocess.check_output([command, "dequantize", small, Path(name, "model.safetensors")])
        shutil.copy(folder / "config.json", name)
        return copy.deepcopy(load(kind, Path(name))), loads(report)


def by_hand(model: Any, spec: str) -> Any:
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(layer, Conv1D):
            layer.weight.copy_(fpjit.simulate(layer.weight.T, spec).T)
        elif isinstance(layer, nn.Linear) and layer is not twin.get_output_embeddings():
            layer.weight.copy_(fpjit.simulate(layer.weight, spec))
    return twin


def compare_language_model(name: str) -> None:
    kind, folder = transformers.AutoModelForCausalLM, download(name)
    # Python's own reference manual is a text that every installation has.
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:100_000]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    original = load(kind, folder)
    models = {
        "original": original,
        "no options": through_the_command(kind, folder, "nvfp4")[0],
        "by hand": by_hand(original, "nvfp4"),
    }
    sums = {label: torch.zeros(2) for label in models}
    for window in torch.tensor(tokens[: WINDOWS * TOKENS]).view(WINDOWS, 1, TOKENS):
        found = {label: model(window).logits[0].log_softmax(-1) for label, model in models.items()}
        for label, logs in found.items():
            divergence = nn.functional.kl_div(
                logs, found["original"], reduction="batchmean", log_target=True
            )
            sums[label] += torch.stack(
                [divergence, nn.functional.nll_loss(logs[:-1], window[0, 1:])]
            )
    for label, total in sums.items():
        divergence, loss = total / WINDOWS
        print(f"{name:<38}{label:<12}KL {divergence:.4f}  perplexity {loss.exp():.2f}")


def compare_image_model(name: str) -> None:
    kind, folder = transformers.AutoModelForImageClassification, download(name)
    rounded, report = through_the_command(kind, folder, "int8:block=row")
    # Smooth seeded noise, which has about the spectrum of a photograph.
    torch.manual_seed(1)
    octaves = [torch.randn(IMAGES, 3, side, side) for side in (4, 14, 56, 224)]
    images = sum(nn.functional.interpolate(x, 224, mode="bilinear") for x in octaves) / 2
    expected = load(kind, folder)(images).logits
    off = (rounded(images).logits - expected).norm() / expected.norm()
    bits = report["total"]["bits_per_value"]
    print(f"{name:<38}no options  logits off by {off:.2%}, at {bits:.3f} bits")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for model_name in LANGUAGE_MODELS:
            compare_language_model(model_name)
        compare_image_model(IMAGE_MODEL)
