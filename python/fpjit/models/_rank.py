"""fpjit.rank: screens many formats, calibrates the best few, and measures those."""

import math
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from torch import nn

from .. import _c, _checks
from .._classify import LINEAR
from .._files import save
from .._progress import is_terminal, show_progress
from .._spec import SpecLike, as_spec
from .._sweep import several
from ..torch._convert import KEEP, choose
from ..torch._orientation import shape_by_outputs
from ..torch._probes import read_batches
from ..torch._selection import Patterns, Weight, check_roundable, covered, find_weights
from . import _text
from ._contest import Contest, check_held
from ._entrants import PLAN
from ._judge import Setting
from ._ranking import Ranking
from ._store import digest, open_store


def choose_weights(model: nn.Module, also: Patterns, skip: Patterns) -> list[Weight]:
    found = find_weights(model)
    if any(weight.is_packed or weight.is_converted for weight in found):
        raise ValueError("the model is rounded already: rank the one that it was made from")
    weights = list(choose(model, found, KEEP, covered(model, found, "also", also), skip))
    for weight in weights:
        check_roundable(weight)
        if not weight.tensor.isfinite().all():
            raise ValueError(f"{weight.names[0]} holds a NaN or an infinity: skip it")
    return weights


def name_specs(specs: Any, weights: list[Weight]) -> dict[str, str]:
    """Each goes by what the user wrote."""
    pairs = specs.items() if isinstance(specs, Mapping) else ((own, own) for own in several(specs))
    named: dict[str, str] = {}
    for given, text in pairs:
        spec = as_spec(text)
        is_short = isinstance(given, str) and (given is not text or not spec.is_written)
        name = given if is_short else spec.name
        if name == PLAN or named.setdefault(name, str(spec)) != str(spec):
            raise ValueError(f"two candidates would be called {name}: give a dict of their names")
        if spec._info.is_read_only:
            raise ValueError(f"the format {name} has no encode, so it can only be read")
        for weight in weights:
            *leading, width = shape_by_outputs(weight.tensor.shape, weight.layer)
            if width % spec._info.rotate_columns or math.prod(leading) % spec._info.rotate_rows:
                raise ValueError(f"the rotation of {name} does not divide {weight.names[0]}")
    return named


def check_fits_layout(
    layout: str | None, weights: list[Weight], named: dict[str, str], setting: Setting
) -> None:
    """So that a ranking does not end in a winner that cannot be saved."""
    if layout is None:
        return
    if layout != "compressed-tensors":
        raise ValueError(f"layout must be 'fpjit' or 'compressed-tensors', not {layout!r}")
    for weight in weights:
        if weight.layer != LINEAR or weight.is_gathered:
            raise ValueError(f"{layout} holds only linear layers, which {weight.names[0]} is not")
    for spec in named.values():
        check_held(layout, as_spec(spec), weights)
    with tempfile.TemporaryDirectory() as trial:
        save(trial, {}, layout=layout, activations=setting.activations)


def rank(
    model: Any,
    specs: Iterable[SpecLike] | Mapping[str, SpecLike] | SpecLike = None,
    *,
    only: bool = False,
    budget: float | None = None,
    text: str | None = None,
    calibration: Iterable[Any] | None = None,
    evaluation: Iterable[Any] | None = None,
    activations: SpecLike = None,
    kv_cache: SpecLike = None,
    also: Patterns = (),
    skip: Patterns = (),
    device: Any = None,
    seed: int = 0,
    executor: Executor | None = None,
    quiet: bool = False,
    layout: str | None = None,
) -> Ranking:
    """Ranks formats for a model's weights by how well each keeps its predictions.

    The model is a folder or a hub's name for transformers, or any module that gives logits. A
    language model samples its own text, unless it is given some. Any other needs `calibration` and
    `evaluation`: batches as fpjit.torch.pack takes them. The model is not changed.

    `specs` join the usual candidates, or with `only` replace them, and are always measured. With a
    `budget` in bits for each rounded value, a spec for each layer competes too.

    With the layout "compressed-tensors", only specs that it holds compete, and the winner is
    saved so.

    An executor's workers measure the finalists, and are sent the model. After an interruption, the
    same call goes on from its last finished step.
    """
    budget = None if budget is None else _checks.positive(budget, "budget")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    if (calibration is None) != (evaluation is None) or (
        text is not None and calibration is not None
    ):
        raise ValueError("give both calibration and evaluation, or text, or none of the three")
    others = (None if spec is None else str(as_spec(spec)) for spec in (activations, kv_cache))
    setting = Setting(next(others), next(others), _checks.seed(seed) % 2**63)
    name_specs(specs := specs if isinstance(specs, Mapping) else several(specs), [])
    if only and not specs:
        raise ValueError("only needs some specs")

    tokenizer = stored = None
    own_folder = getattr(model, "name_or_path", "")
    if isinstance(model, str | os.PathLike):
        title, (model, tokenizer, stored) = os.fspath(model), _text.load_model(model, device)
    elif device is not None:
        raise ValueError("device is for a model's name: a module computes where it is")
    else:
        title = own_folder or type(model).__name__
    weights = choose_weights(model, also, skip)
    named = name_specs(specs, weights)
    layout = None if layout == "fpjit" else layout
    check_fits_layout(layout, weights, named, setting)
    if not _text.is_language_model(model) and (calibration is None or kv_cache is not None):
        wanted = (
            "has no KV cache" if calibration is not None else "needs calibration and evaluation"
        )
        raise ValueError(f"{title} is no causal language model of transformers, so it {wanted}")

    batches, source = None, "text that the model sampled"
    if calibration is not None and evaluation is not None:
        batches = [read_batches(calibration, "calibration"), read_batches(evaluation, "evaluation")]
        source = "the given batches"
    elif text is not None:
        tokenizer = _text.load_tokenizer(own_folder) if own_folder else tokenizer
        batches = list(map(_text.as_batches, _text.windows_of_text(model, tokenizer, text)))
        source = "the given text"

    described = repr(model), repr(getattr(model, "config", None)), dict(model.state_dict())
    options = [weight.names for weight in weights], named, only, budget, tuple(setting), layout
    with open_store(digest(_c.version(), described, options, batches)) as store:
        contest = Contest(model, weights, named, only, budget, setting, store, quiet, layout)
        if store.is_resumed and not quiet:
            print("rank: going on from where it was interrupted", file=sys.stderr)
        try:
            first, second = batches or map(_text.as_batches, contest.sample_text())
            findings, codes = contest.run(first, second, executor, title, source)
        finally:
            if is_terminal() and not quiet:
                show_progress("")
    return Ranking(findings, model, codes, setting, tokenizer, stored, layout)
