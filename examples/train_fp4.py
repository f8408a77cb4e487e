"""Trains a small network in FP4, to compare stochastic rounding and DGE with nearest rounding.

    pip install . torch
    python examples/train_fp4.py

The network learns to imitate another, whose weights are random. For each seed, every recipe starts
from the same weights and sees the same batches.
"""

import argparse
import statistics
from typing import Any

import torch
from torch import Tensor, nn

import fpjit
import fpjit.torch

INPUTS, HIDDEN, OUTPUTS, BATCH, HELD_OUT = 32, 128, 32, 128, 4096
LEARNING_RATE = 3e-3

# Under rule=fit nothing is clipped, so stochastic rounding has no bias.
FP4 = "mxfp4:rule=fit"


def recipes(spec: str) -> dict[str, dict[str, Any]]:
    nearest = {"weights": spec, "activations": spec, "gradients": spec}
    stochastic = {"gradients": fpjit.Spec(f"{spec}{',' if ':' in spec else ':'}round=stochastic")}
    estimated = {"weights": fpjit.torch.FakeQuantize(spec, gradient="dge")}
    return {
        "f32": {},
        "nearest": nearest,
        "stochastic": nearest | stochastic,
        "dge": nearest | estimated,
        "stochastic+dge": nearest | stochastic | estimated,
    }


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(INPUTS, HIDDEN),
        nn.GELU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.GELU(),
        nn.Linear(HIDDEN, OUTPUTS),
    )


def train(recipe: dict[str, Any], steps: int, seed: int) -> float:
    """Returns the squared error on held-out inputs, as a share of the targets' variance."""
    torch.manual_seed(seed)
    teacher, student = network().requires_grad_(False), network()
    data = torch.Generator().manual_seed(seed + 1)
    fpjit.torch.convert(student, **recipe)

    def error(count: int) -> Tensor:
        x = torch.randn(count, INPUTS, generator=data)
        target = teacher(x)
        return nn.functional.mse_loss(student(x), target) / target.var(0).mean()

    optimizer = torch.optim.Adam(student.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        error(BATCH).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return float(error(HELD_OUT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spec", default=FP4, help="a spec with no round= key")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3, help="how often to train with each recipe")
    options = parser.parse_args()
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    try:
        compared = recipes(options.spec)
    except ValueError as error:
        parser.error(str(error))
    print(f"Held-out squared error over the targets' variance, after {options.steps} steps")
    print("recipe            mean   least    most")
    for name, recipe in compared.items():
        errors = [train(recipe, options.steps, seed) for seed in range(options.seeds)]
        figures = statistics.mean(errors), min(errors), max(errors)
        print(f"{name:14}", *(f"{figure:7.4f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
