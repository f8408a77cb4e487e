"""Checks and conversions of arguments, in forms that torch.compile can trace."""

from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._spec import SpecLike, as_spec

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_floats(x: Any, name: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be of f16, bf16, f32 or f64, not {x.dtype}")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Called and not traced: in PyTorch 2.11, any trace takes torch's own function for true."""
    return torch.compiler.is_exporting()


def refuse_export(what: str) -> None:
    if is_exporting():
        raise RuntimeError(f"torch.export cannot take {what}: save the state_dict instead")


def spec_text(spec: SpecLike) -> str:
    """Ops take a spec as text, and parse it when they run."""
    if isinstance(spec, str):
        return spec
    if isinstance(spec, torch.dtype):
        return str(spec).removeprefix("torch.")
    return as_spec(spec)._text


def seed_tensor(seed: Any) -> Tensor:
    """The same 64 bits, on the CPU so that reading them waits for no GPU."""
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.ndim:
            raise TypeError("a seed in a tensor must be an int64 with no dimensions")
        return seed
    bits = _checks.seed(seed)
    return torch.tensor(bits - 2**64 if bits >= 2**63 else bits, dtype=torch.int64, device="cpu")


def seed_value(seed: Tensor | None) -> int | None:
    return None if seed is None else int(seed.item()) % 2**64


def expert_runs(experts: Tensor, count: int) -> list[tuple[int, slice]]:
    """Each run of rows that go to one expert. Rows for none of the `count` are left out."""
    chosen, lengths = torch.unique_consecutive(experts, return_counts=True)
    runs = zip(chosen.tolist(), lengths.tolist(), lengths.cumsum(0).tolist(), strict=True)
    return [(expert, slice(end - length, end)) for expert, length, end in runs if expert < count]


def text_tensor(text: str) -> Tensor:
    """For a state_dict, since safetensors holds nothing but tensors."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def tensor_text(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode(errors="replace")
