"""How much the model's predictions mind an error in each weight.

To second order, the KL from errors e in a layer is half of sum(g[i] * c[j] * e[i, j]^2). g is the
mean squared gradient at output i, for labels that the model itself draws. c is what an error costs
at input j once feedback has made up for what it can.
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from .._classify import is_convolution
from ..torch._moments import each_feedback
from ..torch._probes import Product, probed_twin, run_batch, token_mask
from ..torch._selection import Weight
from ._judge import logits_of
from ._text import draw

Hear = Callable[[float], None]
# A language model has a few huge inputs, whose gradients are tiny. Times the mean gradient, they
# would outweigh all the rest.
CEILING = 4


@torch.inference_mode(False)
@torch.enable_grad()
def squared_gradients(
    model: nn.Module, weights: list[Weight], batches: list[Any], seed: int, hear: Hear
) -> dict[str, Tensor]:
    """For each part of each weight, and each of its outputs."""
    layers = {weight.names[0]: weight.layer for weight in weights}
    sums: dict[str, Tensor] = {}
    # Every product depends on this, so a backward pass to it visits them all, and no parameter.
    root = torch.zeros((), device=weights[0].tensor.device, requires_grad=True)

    def watch(product: Product) -> None:
        name, parts, first, count = product.name, product.parts, product.first, len(product.x)
        axis = 1 if is_convolution(layers[name]) else -1

        def add(gradient: Tensor) -> None:
            squares = gradient.float().square().movedim(axis, -1).reshape(-1, gradient.shape[axis])
            found = squares.sum(0).view(count, -1).cpu()
            sums.setdefault(name, found.new_zeros(parts, found.shape[1]))[first:][:count] += found

        product.y.add_(root).register_hook(add)  # type: ignore[no-untyped-call]

    twin, tokens = probed_twin(model, layers, watch), 0
    generator = torch.Generator().manual_seed(seed)
    for done, batch in enumerate(batches, 1):
        logits, mask = logits_of(run_batch(twin, batch)), token_mask(batch)
        if mask is not None and logits.shape[:-1] == mask.shape:
            logits = logits[mask.to(logits.device)]
        logits = logits.reshape(-1, logits.shape[-1])
        loss = nn.functional.cross_entropy(
            logits.float(), draw(logits.detach(), generator)[:, 0], reduction="sum"
        )
        if loss.requires_grad:
            torch.autograd.grad(loss, root, allow_unused=True)
        tokens += len(logits)
        hear(done / len(batches))
    return {name: total / tokens for name, total in sums.items()}


def input_costs(
    model: nn.Module,
    weights: list[Weight],
    batches: list[Any],
    rotations: Iterable[int],
    hear: Hear,
) -> dict[str, dict[int, Tensor]]:
    """Under each rotation that fits a weight: for each of its parts, and each of their inputs."""
    found: dict[str, dict[int, Tensor]] = {}
    with closing(each_feedback(model, weights, batches, CEILING)) as steps:
        for done, (weight, feedback) in enumerate(steps, 1):
            if feedback is not None:
                fitting = [run for run in rotations if feedback._moments.shape[-1] % run == 0]
                found[weight.names[0]] = {
                    run: feedback._factors(run).costs.cpu() for run in fitting
                }
            hear(done / len(weights))
    if not found:
        raise ValueError("the calibration's batches reach no product of the weights to be rounded")
    return found
