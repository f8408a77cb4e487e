"""Tells a forward pass, which must see rounded weights, from code that maintains the parameters.

It reads the call stack. Hooks would miss a call of `forward` itself, a parent that is added later,
and a function that checkpointing computes again.
"""

import sys

import torch
import torch.utils.checkpoint

CHECKPOINTING = vars(torch.utils.checkpoint)
# They swap, shard or offload parameters while a forward pass runs.
MOVERS = ("torch.nn.utils._named_member_accessor", "torch.distributed.", "accelerate.")


def caller_module() -> str:
    """The module whose code reads or deletes the attribute that the calling function serves."""
    return str(sys._getframe(2).f_globals.get("__name__"))


def is_in_forward() -> bool:
    frame = sys._getframe(1)
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_code.co_name in ("forward", "_call_impl") or frame.f_globals is CHECKPOINTING:
            return True
    return False
