"""PyTorch has no read-only tensors, so a copy that could be taken for the original is a subclass.

Nothing imports this module before the caller has imported torch.
"""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


class ReadOnlyCopy(torch.Tensor):
    """A write to it raises, and so does one to a view of it. Other results are plain tensors."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            copies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            versions = [copy._version for copy in copies]
            result = func(*args, **(kwargs or {}))
            if versions != [copy._version for copy in copies]:
                raise ValueError(
                    "this tensor is a read-only copy, so a write cannot reach what it was made "
                    "from: write to its clone(), and build from that"
                )
            if type(result) in (tuple, list):
                return type(result)(keep_read_only(item, copies) for item in result)
            return keep_read_only(result, copies)

    def plain(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.plain().clone()


def keep_read_only(result: Any, copies: list[ReadOnlyCopy]) -> Any:
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    is_plain = type(result) is torch.Tensor and result.layout is torch.strided
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    if is_plain and any(is_alias(result, copy) for copy in copies):
        return result.as_subclass(ReadOnlyCopy)
    return result


def read_only_tensor(copy: torch.Tensor) -> ReadOnlyCopy:
    # A tensor from inference mode has no version to watch.
    with torch.inference_mode(False):
        return (copy.clone() if copy.is_inference() else copy).as_subclass(ReadOnlyCopy)
