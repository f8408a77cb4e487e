"""What a quantizer remembers between calls, and how an op, which takes tensors, reaches that."""

from __future__ import annotations

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from .._casts import quantize
from .._qtensor import QTensor
from .._training import ScalingState
from ._arguments import seed_tensor
from ._threads import hosted

# What a cast does to its scaling state. A repeatable one records only if its seed is new, so that a
# forward pass that is computed again rounds as it did before.
PEEK, RECORD, REPEATABLE = range(3)
REMEMBERED_CALLS = 1024

histories: WeakValueDictionary[int, History] = WeakValueDictionary()
numbers = itertools.count()
tracker = ModuleTracker()


class History:
    def __init__(self, seed: int, scaling: ScalingState | None) -> None:
        self.seed, self.scaling = seed, scaling
        self.scales_by_seed: dict[int, Tensor] = {}
        self.seeds_by_tag: dict[int, int] = {}
        self.calls, self.has_repeated = 0, False  # Since the last backward pass that repeated one.

    def next_seed(self, tag: int) -> int:
        seed, self.seed = self.seed, (self.seed + 1) % 2**64
        remember(self.seeds_by_tag, tag, seed)
        self.calls, self.has_repeated = 1 if self.has_repeated else self.calls + 1, False
        return seed

    def repeated_seed(self, tag: int) -> int:
        self.has_repeated = True
        if tag in self.seeds_by_tag:
            return self.seeds_by_tag[tag]
        if self.calls > 1:
            raise RuntimeError(
                "a FakeQuantize cannot tell which call is being recomputed: checkpoint with "
                f"preserve_rng_state=True, and at most {REMEMBERED_CALLS} calls to a backward pass"
            )
        return (self.seed - 1) % 2**64

    def quantize(self, x: Tensor, seed: int, mode: int) -> QTensor:
        """Under delayed scaling."""
        assert self.scaling
        source = hosted(x)
        if mode == REPEATABLE and seed in self.scales_by_seed:
            return quantize(source, self.scaling.spec, scales=self.scales_by_seed[seed], seed=seed)
        state = ScalingState.restore(self.scaling.save()) if mode == PEEK else self.scaling
        q: QTensor = state.quantize(source, seed=seed)
        if mode == REPEATABLE:
            remember(self.scales_by_seed, seed, q.scales.clone())
        return q


def remember(memory: dict[int, Any], key: int, value: Any) -> None:
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > REMEMBERED_CALLS:
        del memory[next(iter(memory))]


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
    # Checkpointing rewinds PyTorch's generator, so a call that it repeats draws the same tag.
    tag = int(torch.randint(2**63 - 1, (), device="cpu"))
    # It does so inside the backward pass, and unlike a hook, with autograd on.
    is_repeated = is_grad_enabled and tracker.is_bw
    return seed_tensor(history.repeated_seed(tag) if is_repeated else history.next_seed(tag))


@take_seed.register_fake
def _(handle: Tensor, is_grad_enabled: bool) -> Tensor:
    return handle.new_empty(())


# A compiler keeps such calls in order and never repeats one. It would repeat an update of a tensor
# under checkpointing, and from the updated value.
take_seed.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
