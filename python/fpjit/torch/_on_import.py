"""Runs an action once another package's module is imported, without importing it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


@dataclass
class Watcher:
    name: str
    action: Callable[[], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == self.name else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            self.action()

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, Watcher(name, action))
