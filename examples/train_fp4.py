"""Trains a small transformer under each recipe, and in FP4 with simpler roundings.

    pip install . torch
    python examples/train_fp4.py

It learns the next byte of the reference manual that comes with Python. For each seed, every
recipe starts from the same weights and sees the same batches.
"""

import argparse
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import fpjit
import fpjit.torch

WIDTH, DEPTH, HEADS, CONTEXT, BATCH, HELD_OUT = 64, 2, 4, 32, 32, 512
LEARNING_RATE = 6e-3

# Under rule=fit nothing is clipped, so stochastic rounding has no bias.
FP4 = "mxfp4:rule=fit"


def recipes(spec: str) -> dict[str, dict[str, Any]]:
    nearest = {"weights": spec, "activations": spec, "gradients": spec}
    stochastic = {"gradients": fpjit.Spec(f"{spec}{',' if ':' in spec else ':'}round=stochastic")}
    estimated = {"weights": fpjit.torch.FakeQuantize(spec, gradient="dge")}
    return {
        "f32": {},
        **{name: {"recipe": name} for name in ("fp8", "mxfp8", "nvfp4")},
        "nearest": nearest,
        "stochastic": nearest | stochastic,
        "dge": nearest | estimated,
    }


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        options: dict[str, Any] = {"dropout": 0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(DEPTH)
        )
        self.norm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.lm_head(self.norm(x))


def read_windows() -> tuple[Tensor, Tensor]:
    """Those to train on, and those held out. Some paragraphs are in several topics."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    text = torch.tensor(list("\n\n".join(paragraphs).encode()))
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order[HELD_OUT:]], windows[order[:HELD_OUT]]


def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(recipe: dict[str, Any], data: tuple[Tensor, Tensor], steps: int, seed: int) -> float:
    """Returns the held-out loss, with the forward pass still rounded."""
    torch.manual_seed(seed)
    model, (windows, held_out) = Transformer(), data
    batches = torch.randint(len(windows), (steps, BATCH))
    fpjit.torch.convert(model, **recipe, quiet=True)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in batches:
        optimizer.zero_grad()
        loss_on(model, windows[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return float(loss_on(model.eval(), held_out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spec", default=FP4, help="for the last three rows, with no round= key")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3, help="how often to train with each recipe")
    options = parser.parse_args()
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    try:
        compared = recipes(options.spec)
    except ValueError as error:
        parser.error(str(error))
    data = read_windows()
    print(f"Held-out cross-entropy in nats for each byte, after {options.steps} steps")
    print("recipe            mean   least    most")
    for name, recipe in compared.items():
        losses = [train(recipe, data, options.steps, seed) for seed in range(options.seeds)]
        figures = statistics.mean(losses), min(losses), max(losses)
        print(f"{name:14}", *(f"{figure:7.4f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
