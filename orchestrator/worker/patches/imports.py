"""Patches a library when the script imports it, so that nothing is imported on the script's behalf."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._action()

            spec.loader.exec_module = execute_and_patch
        return spec


def _after_import(spec: Any, action: Callable[[], None]) -> None:
    """For a module that is being imported. The import system clears a flag of its spec when it has finished."""
    kind: Any = type(spec)

    def set_attribute(self: ModuleSpec, name: str, value: Any) -> None:
        kind.__setattr__(self, name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            action()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})


def when_imported(name: str, action: Callable[[], None]) -> None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):  # it is what imports torch, in a process that is attached only then
        _after_import(spec, action)
    elif name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))
