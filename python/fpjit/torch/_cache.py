"""A KV cache for transformers that holds codes."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from .. import _c, _checks
from .._casts import dequantize, quantize
from .._pieces import concatenate
from .._qtensor import QTensor
from .._spec import Spec, SpecLike, as_spec
from ._threads import hosted

# So many tokens share a scale that a spec gives to a whole column or tensor.
SHARING_TOKENS = 32


def tokens_in_a_group(spec: Spec) -> int:
    """A group is rounded at once, so that no block is rounded before its values are there."""
    rows = spec._rounded_rows
    return math.lcm(spec._row_group, SHARING_TOKENS) if rows == _c.WHOLE else rows


class PackedStates:
    """Keys or values, as [batch, heads, tokens, size]: packed pieces, then an incomplete group."""

    def __init__(self, spec: Spec, seed: int | None) -> None:
        self.spec, self.seed, self.group = spec, seed, tokens_in_a_group(spec)
        self.pieces: list[QTensor] = []
        self.rest: Tensor | None = None

    @property
    def length(self) -> int:
        return sum(x.shape[-2] for x in self.parts())

    def parts(self) -> list[Any]:
        return [] if self.rest is None else [*self.pieces, self.rest]

    def append(self, states: Tensor) -> None:
        if states.requires_grad and torch.is_grad_enabled():
            raise ValueError("a PackedCache passes no gradient: call the model under no_grad()")
        states = states if self.rest is None else torch.cat([self.rest, states], -2)
        whole = states.shape[-2] // self.group * self.group
        if whole:
            seed = self.seed if self.seed is None else (self.seed + self.length) % 2**64
            self.pieces.append(quantize(hosted(states[..., :whole, :]), self.spec, seed=seed))
            with suppress(ValueError):  # Each piece may have scales that all its tokens share.
                self.pieces[-2:] = [concatenate(self.pieces[-2:], axis=-2)]
        self.rest = states[..., whole:, :].clone()

    def decoded(self) -> Tensor:
        assert self.rest is not None
        values = [dequantize(q, dtype=self.rest.dtype) for q in self.pieces]
        is_one = len(values) == 1 and not self.rest.shape[-2]
        return values[0] if is_one else torch.cat([*values, self.rest], -2)

    def crop(self, length: int) -> None:
        while self.rest is not None and self.pieces and self.length - self.rest.shape[-2] > length:
            last = self.pieces.pop()
            self.rest = self.rest[..., :0, :]
            kept = max(length - self.length, 0) // self.group * self.group
            self.pieces += [last[..., :kept, :]] if kept else []
            cut = last[..., kept : kept + self.group, :]
            self.rest = dequantize(cut, dtype=self.rest.dtype)
        if self.rest is not None:
            packed = self.length - self.rest.shape[-2]
            self.rest = self.rest[..., : max(length - packed, 0), :]

    def change(self, function: Callable[[Any], Any]) -> None:
        if self.rest is not None:
            *self.pieces, self.rest = map(function, self.parts())


class PackedLayer(cache_utils.DynamicLayer):  # type: ignore[no-untyped-call]
    """Other code reads `keys` and `values`, and gets them decoded."""

    def __init__(self, keys: Spec, values: Spec, seed: int | None) -> None:
        self.is_initialized = False
        self.states = PackedStates(keys, seed), PackedStates(values, seed)

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self.states[0].decoded() if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self.states[1].decoded() if self.is_initialized else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.update(key_states[..., :0, :], value_states[..., :0, :])

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        for states, new in zip(self.states, (key_states, value_states), strict=True):
            states.append(new)
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.states[0].length

    def reset(self) -> None:
        self.is_initialized = False
        for states in self.states:
            states.pieces, states.rest = [], None

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the tokens to remove, not {tokens_to_remove}")
        for states in self.states:
            states.crop(max(states.length + int(tokens_to_remove), 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        chosen = torch.as_tensor(indices).cpu()
        for states in self.states:
            states.change(lambda x: x[chosen])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        for states in self.states:
            states.change(lambda x: x[torch.arange(x.shape[0]).repeat_interleave(repeats)])


class PackedCache(cache_utils.Cache):
    """Keeps keys in one spec, and values in that or another. Pass it as `past_key_values`.

    A model with other layers than attention needs its `config`, and those stay as they are.
    """

    def __init__(
        self,
        keys: SpecLike,
        values: SpecLike = None,
        *,
        config: Any = None,
        seed: int | None = None,
    ) -> None:
        specs = as_spec(keys), as_spec(keys if values is None else values)
        if seed is None and any(spec.is_stochastic for spec in specs):
            raise ValueError("stochastic rounding needs a seed")
        make = partial(PackedLayer, *specs, None if seed is None else _checks.seed(seed))
        if config is None:
            super().__init__(layer_class_to_replicate=make)  # type: ignore[arg-type]
            return
        plain = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
        usual = cache_utils.DynamicCache(config=config).layers
        if not any(type(layer) in plain for layer in usual):
            raise ValueError(
                "the model has no layer of plain attention, whose cache could be packed"
            )
        super().__init__(layers=[make() if type(layer) in plain else layer for layer in usual])

    @property
    def nbytes(self) -> int:
        """Of its keys and values."""
        packed = (layer for layer in self.layers if isinstance(layer, PackedLayer))
        return sum(x.nbytes for layer in packed for states in layer.states for x in states.parts())
