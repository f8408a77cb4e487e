"""A scaling state's cast, with its maximum taken across a process group of torch.distributed."""

import math
import sys
from ctypes import pointer
from typing import Any

from . import _c
from ._arrays import as_operand
from ._launch import call_with_options
from ._layout import Operand
from ._place import check_together
from ._torch import torch_place


class Group:
    def __init__(self, members: Any) -> None:
        self.distributed: Any = sys.modules.get("torch.distributed")
        if not isinstance(members, getattr(self.distributed, "ProcessGroup", ())):
            raise TypeError(
                "group must be a ProcessGroup of torch.distributed that this process is in, not "
                + type(members).__name__
            )
        self.members = members

    def quantize(
        self, state: _c.Owned, x: Operand, q: Operand, seed: int | None, transpose: Operand | None
    ) -> None:
        home = x.layout.place
        place = torch_place("cuda" if home.is_gpu else "cpu", home.device.index)
        check_together([home, place])
        amax = place.empty((1,), place.find_dtype("float32"))
        failures: list[BaseException] = []

        def reduce(_: int | None) -> bool:
            try:
                # Whether a collective's maximum keeps a NaN depends on the order of the ranks.
                amax.nan_to_num_(nan=math.inf, posinf=math.inf)
                self.distributed.all_reduce(amax, self.distributed.ReduceOp.MAX, self.members)
            except BaseException as failure:  # It cannot pass through C.
                failures.append(failure)
            return not failures

        group = _c.ScalingGroup(
            amax=pointer(as_operand(place, amax).tensor()), reduce=_c.ScalingGroupReduce(reduce)
        )
        try:
            call_with_options(
                _c.scaling_quantize_in_group, state, group, x, q, seed=seed, transpose=transpose
            )
        except OSError:
            if failures:
                raise failures.pop() from None
            raise
