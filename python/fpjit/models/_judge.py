"""Measures a packed model against its original."""

import inspect
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._qtensor import QTensor
from ..torch._convert import packed_as
from ..torch._install import install
from ..torch._loading import accept_saved_codes
from ..torch._probes import Model, run_batch, token_mask, twin_of
from ..torch._quantizer import FakeQuantize
from ..torch._selection import find_weights
from ..torch._use import Roles
from ._text import is_language_model

# The columns of scores, which have a row of sums for each sequence or example.
TOKENS, KL, AGREED, PREDICTED, SURPRISE, OWN_SURPRISE = range(6)
TIMED_TURNS, TIMED_SECONDS = 25, 2.0


class Setting(NamedTuple):
    """What is rounded beside the weights."""

    activations: str | None
    kv_cache: str | None
    seed: int


def logits_of(output: Any) -> Tensor:
    found = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    )
    found = found[0] if isinstance(found, tuple | list) and found else found
    if not isinstance(found, Tensor) or found.ndim < 2 or found.shape[-1] < 2:
        raise ValueError(
            "the model must give logits, with two classes or more along the last axis: as a "
            "tensor, first in a tuple, or under the name logits. Wrap it in a module that does"
        )
    return found


def packed_twin(model: Model, codes: Mapping[str, QTensor], setting: Setting) -> Model:
    twin = twin_of(model)
    rounding = FakeQuantize(setting.activations, seed=setting.seed) if setting.activations else None
    for weight in find_weights(twin):
        if weight.names[0] in codes:
            packed: Any = packed_as(weight, codes[weight.names[0]].to(weight.tensor.device))
            for slot, name in weight.slots.items():
                slot.module._parameters[slot.name] = packed
                own = rounding._copy_for(name) if rounding and slot.has_products else None
                install(slot, weight.layer, Roles(None, own))
    accept_saved_codes(twin)
    return twin


@torch.no_grad()
def run(model: Any, batch: Any, setting: Setting | None) -> Tensor:
    if setting is None or setting.kv_cache is None:
        return logits_of(run_batch(model, batch))
    from ..torch._cache import PackedCache

    cache = PackedCache(setting.kv_cache, config=model.config, seed=setting.seed)
    # Versions of transformers differ in the name.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return logits_of(run_batch(model, batch, use_cache=True, **{name: cache}))


def predictions(model: nn.Module, batches: list[Any]) -> list[Tensor]:
    """The original's log-probabilities."""
    twin = twin_of(model)
    return [run(twin, batch, None).float().log_softmax(-1).cpu() for batch in batches]


def score_sequence(own: Tensor, logits: Tensor, kept: Tensor | None, tokens: Any) -> list[float]:
    logs = logits.float().log_softmax(-1).reshape(-1, logits.shape[-1])
    own = own.to(logs).view_as(logs)
    is_real = logs.new_ones(len(logs), dtype=torch.bool) if kept is None else kept.to(logs.device)
    # A class that the original rules out adds nothing, but would give a NaN.
    kls = (own - logs).mul_(own.exp()).where(own > -math.inf, 0).sum(-1).double()
    sums = [is_real, kls[is_real], (own.max(-1).indices == logs.max(-1).indices)[is_real]]
    if tokens is not None:
        is_known, following = is_real[:-1] & is_real[1:], tokens[1:, None].to(logs.device)
        sums += [is_known, *(-x.gather(1, following)[is_known] for x in (logs, own))]
    return [float(x.sum()) for x in sums] + [0.0] * (OWN_SURPRISE + 1 - len(sums))


def score(
    model: nn.Module,
    codes: Mapping[str, QTensor],
    batches: list[Any],
    setting: Setting,
    originals: list[Tensor] | None = None,
) -> Tensor:
    """It is also an executor's job, which works out the originals for itself."""
    twin, rows = packed_twin(model, codes, setting), []
    for index, batch in enumerate(batches):
        [own] = predictions(model, [batch]) if originals is None else [originals[index]]
        logits, mask = run(twin, batch, setting), token_mask(batch)
        tokens: Any = batch.get("input_ids") if isinstance(batch, dict) else batch
        tokens = tokens[0] if isinstance(tokens, tuple | list) else tokens
        predicts = is_language_model(model) and getattr(tokens, "shape", ()) == logits.shape[:-1]
        for i in range(len(logits)):
            kept = mask[i] if mask is not None and mask.shape == logits.shape[:-1] else None
            rows.append(score_sequence(own[i], logits[i], kept, tokens[i] if predicts else None))
    return torch.tensor(rows, dtype=torch.float64)


def mean_and_error(sums: Tensor, counts: Tensor) -> tuple[float, float | None]:
    """The tokens of a sequence go together, so the error is that over sequences."""
    mean, size = float(sums.sum() / counts.sum()), len(sums)
    if size < 2 or not math.isfinite(mean):
        return mean if math.isfinite(mean) else math.inf, None
    spread = (sums - mean * counts).square().sum() * size / (size - 1)
    return mean, float(spread.sqrt() / counts.sum())


def is_tie(scores: Tensor, others: Tensor) -> bool:
    """Both saw the same text, so it is their differences that count: within two standard errors."""
    mean, error = mean_and_error(scores[:, KL] - others[:, KL], scores[:, TOKENS])
    return math.isfinite(mean) and (error is None or abs(mean) <= 2 * error)


def perplexity(scores: Tensor, column: int) -> float | None:
    count = scores[:, PREDICTED].sum()
    return (
        float((scores[:, column].sum() / count).exp().nan_to_num(math.inf, math.inf))
        if count
        else None
    )


def relative_speed(model: nn.Module, twin: nn.Module, batch: Any, setting: Setting) -> float:
    """On one token or example. The two take turns, since a machine's speed drifts."""
    piece = (slice(1), slice(1)) if is_language_model(model) else (slice(1),)
    single = tree_map_only(Tensor, lambda x: x[piece[: x.ndim]], batch)
    original, ratios = twin_of(model), list[float]()

    def seconds(which: nn.Module, own: Setting | None) -> float:
        start = time.perf_counter()
        run(which, single, own).sum().item()  # It waits for a GPU.
        return time.perf_counter() - start

    seconds(twin, setting)
    deadline = time.perf_counter() + TIMED_SECONDS
    while len(ratios) < 3 or (len(ratios) < TIMED_TURNS and time.perf_counter() < deadline):
        ratios.append(seconds(original, None) / seconds(twin, setting))
    return statistics.median(ratios)
