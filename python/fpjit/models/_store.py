"""The finished steps of a ranking, on disk until it ends, so that it can resume."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from .. import _c, _context

# What an interrupted ranking left is dropped after a week.
LONGEST_WAIT = 7 * 24 * 3600


def digest(*facts: Any) -> str:
    """Of tensors and plain values, in any containers."""
    leaves, structure = tree_flatten(facts)
    state = hashlib.blake2b(str(structure).encode(), digest_size=16)
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            state.update(f"{leaf.dtype} {leaf.shape}".encode())
            state.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            state.update(repr(leaf).encode())
    return state.hexdigest()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_resumed = any(folder.iterdir())

    def path(self, name: str) -> Path:
        return self.folder / digest(name)

    def __contains__(self, name: str) -> bool:
        return self.path(name).exists()

    def __getitem__(self, name: str) -> Any:
        return torch.load(self.path(name), "cpu", weights_only=True)

    def __setitem__(self, name: str, value: Any) -> None:
        with open(self.folder / "unfinished", "wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.path(name))

    def step(self, name: str, work: Callable[[], Any]) -> Any:
        if name not in self:
            self[name] = work()
        return self[name]


def has_disk_cache() -> bool:
    try:
        _c.cache_describe(_context.current, _c.CacheInfo())
    except (OSError, ValueError):
        return False
    return True


@contextmanager
def open_store(key: str) -> Iterator[Store]:
    """If the disk cache is off or is not safe to use, nothing outlasts the process."""
    info = _c.ContextInfo()
    _c.context_describe(_context.current, info)
    if not has_disk_cache():
        with tempfile.TemporaryDirectory() as temporary:
            yield Store(Path(temporary))
        return
    cache = Path(os.fsdecode(info.cache_directory))
    folder = cache / "rank" / key
    for own in (cache, folder.parent, folder):
        own.mkdir(0o700, parents=True, exist_ok=True)
    for old in folder.parent.iterdir():
        if old != folder and old.stat().st_mtime < time.time() - LONGEST_WAIT:
            shutil.rmtree(old, ignore_errors=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError("the very same ranking is running in another process") from None
        yield Store(folder)
        shutil.rmtree(folder)
    finally:
        os.close(lock)
