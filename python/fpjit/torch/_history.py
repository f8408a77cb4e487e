"""What a quantizer remembers between calls, and how an op, which takes tensors, reaches that."""

from __future__ import annotations

import itertools
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from .._casts import dequantize, simulate
from .._training import ScalingState
from ._arguments import seed_tensor
from ._threads import hosted

# What a cast does to its scaling state. A repeatable one records only if its seed is new, so that a
# forward pass that is computed again rounds as it did before.
PEEK, RECORD, REPEATABLE = range(3)
REMEMBERED_CASTS = 64

histories: WeakValueDictionary[int, History] = WeakValueDictionary()
numbers = itertools.count()
tracker = ModuleTracker()


class History:
    def __init__(self, seed: int, scaling: ScalingState | None) -> None:
        self.seed, self.scaling = seed, scaling
        self.scales_by_seed: dict[int, Tensor] = {}

    def round_trip(self, x: Tensor, seed: int, mode: int) -> tuple[Tensor, Tensor]:
        """Under delayed scaling. Also returns the scale that decodes."""
        assert self.scaling
        source = hosted(x)
        if mode == REPEATABLE and seed in self.scales_by_seed:
            scale = self.scales_by_seed[seed].clone()
            return simulate(source, self.scaling.spec, scales=scale, seed=seed), scale
        state = ScalingState.restore(self.scaling.save()) if mode == PEEK else self.scaling
        q = state.quantize(source, seed=seed)
        scale = q.scales
        if mode == REPEATABLE:
            self.scales_by_seed[seed] = scale.clone()
            if len(self.scales_by_seed) > REMEMBERED_CASTS:
                del self.scales_by_seed[next(iter(self.scales_by_seed))]
        return dequantize(q, dtype=x.dtype), scale


def new_handle(history: History) -> Tensor:
    """A tensor and not a number, so that one compiled graph serves every layer."""
    number = next(numbers)
    with torch.inference_mode(False):
        handle = torch.tensor(number, device="cpu")
    # A pending backward pass may hold the handle for longer than its module lives.
    vars(handle)["history"] = histories[number] = history
    return handle


def find_history(handle: Tensor) -> History:
    history = histories.get(int(handle.item()))
    if history is None:
        raise RuntimeError("the FakeQuantize that this graph was traced from no longer exists")
    return history


@torch.library.custom_op("fpjit::take_seed", mutates_args=())
def take_seed(handle: Tensor, is_grad_enabled: bool) -> Tensor:
    history = find_history(handle)
    # Checkpointing repeats a call inside the backward pass, and unlike a hook, with autograd on.
    if not (is_grad_enabled and tracker.is_bw):
        history.seed = (history.seed + 1) % 2**64
    return seed_tensor((history.seed - 1) % 2**64)


@take_seed.register_fake
def _(handle: Tensor, is_grad_enabled: bool) -> Tensor:
    return handle.new_empty(())


# A compiler keeps such calls in order and never repeats one. It would repeat an update of a tensor
# under checkpointing, and from the updated value.
take_seed.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
