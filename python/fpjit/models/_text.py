"""A language model from a folder or a hub, and tokens to calibrate and judge it on."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..torch._probes import probed_twin
from ..torch._selection import find_weights
from ._checkpoints import load_folder, load_gguf, place_of_gguf

WINDOW, WINDOWS_A_BATCH = 128, 8
CALIBRATION_WINDOWS, JUDGING_WINDOWS, FEWEST_WINDOWS = 96, 32, 4


def load_model(name: str | os.PathLike[str], device: Any) -> tuple[Any, Any, torch.dtype]:
    """Also returns its tokenizer, and the dtype of its files. A CPU computes in f32."""
    if not importlib.util.find_spec("transformers"):
        raise ImportError(
            "a model's name needs transformers; install it with: pip install 'fpjit[models]'"
        )
    is_gguf = os.fspath(name).lower().endswith(".gguf")
    if os.path.isfile(name) and not is_gguf:
        raise ValueError(
            f"{name} is a file, but a model is a folder with a config, a GGUF file or a hub's name"
        )
    try:
        device = torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"PyTorch cannot compute on {device}: {error}") from None
    model, report, stored = load_gguf(name) if is_gguf else load_folder(name)
    model = model.to(device, torch.float32 if device.type == "cpu" else stored)
    if report["missing_keys"] or looks_ahead(model):
        raise ValueError(
            f"{name} is no whole causal language model. In Python, fpjit.rank takes any model, "
            "with batches of its inputs"
        )
    return model, load_tokenizer(name), stored


@torch.no_grad()
def looks_ahead(model: Any) -> bool:
    """transformers loads an encoder as a causal model too, and no setting tells them apart."""
    one, other = model(torch.tensor([[3, 4], [3, 5]], device=model.device)).logits[:, 0].float()
    return bool((one - other).norm() > 0.01 * one.norm())


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    """None if a folder has none, since text that the model samples needs none."""
    import transformers

    if os.path.isfile(name):
        return transformers.AutoTokenizer.from_pretrained(**place_of_gguf(name))
    files = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
    if os.path.isdir(name) and not any(os.path.exists(os.path.join(name, own)) for own in files):
        return None
    return transformers.AutoTokenizer.from_pretrained(name)


def is_language_model(model: Any) -> bool:
    generates = getattr(model, "can_generate", lambda: False)()
    return bool(generates and not model.config.is_encoder_decoder)


def window_of(model: Any) -> int:
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(WINDOW, longest or WINDOW)


def windows_of_text(model: Any, tokenizer: Any, text: str) -> tuple[Tensor, Tensor]:
    """The judging windows come from the last fifth, and calibration sees nothing of that."""
    if tokenizer is None:
        raise ValueError("text needs a tokenizer, and the model came with none")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    # Some models go wrong on a window that lacks their first token.
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    length = window_of(model) - len(start)
    count = len(tokens) // length
    if count < FEWEST_WINDOWS:
        raise ValueError(
            f"the text has {len(tokens)} tokens, but needs {FEWEST_WINDOWS * length} at least"
        )
    windows = torch.tensor([start + tokens[i * length : (i + 1) * length] for i in range(count)])
    cut = count - max(count // 5, 2)

    def spread(some: Tensor, most: int) -> Tensor:
        return some[torch.linspace(0, len(some) - 1, min(most, len(some))).round().long()]

    return spread(windows[:cut], CALIBRATION_WINDOWS), spread(windows[cut:], JUDGING_WINDOWS)


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One class for each row. It is many times as fast as multinomial."""
    totals = logits.float().softmax(-1).cumsum(-1)
    if not totals[..., -1].isfinite().all():
        raise ValueError("the model's own logits hold a NaN or an infinity")
    marks = torch.rand((*totals.shape[:-1], 1), generator=generator).to(totals) * totals[..., -1:]
    return torch.searchsorted(totals, marks).clamp(max=totals.shape[-1] - 1)


def sample_windows(model: Any, count: int, seed: int, hear: Callable[[float], None]) -> Tensor:
    """Each starts from a common token at random, and follows the model's own distribution."""
    import transformers

    linear = [
        weight.names[0] for weight in find_weights(model) if weight.role in ("weight", "head")
    ]
    twin, length = probed_twin(model, linear, lambda _: None), window_of(model)
    # The model's own settings would bend the distribution, or stop early.
    settings: Any = transformers.GenerationConfig
    twin.generation_config = settings(max_length=length, use_cache=True)
    generator = torch.Generator().manual_seed(seed)
    common = max(model.config.get_text_config().vocab_size // 16, 1)
    starts = torch.randint(common, (count, 1), generator=generator).to(model.device)

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        hear(tokens.shape[1] / length)
        return torch.zeros_like(logits).scatter_(1, draw(logits, generator), 1)

    windows: Tensor = twin.generate(
        starts,
        attention_mask=torch.ones_like(starts),
        logits_processor=transformers.LogitsProcessorList([choose]),
    )
    return windows.cpu()


def as_batches(windows: Tensor) -> list[Any]:
    return [{"input_ids": some.clone()} for some in torch.split(windows, WINDOWS_A_BATCH)]
