"""Sees every call of a module's `training_step`, which Lightning and its like call in place of `forward`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from orchestrator.worker.patches.module_calls import Call


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def watch(on_step: Callable[[Call, torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    """Holds for the classes that exist, and for those that are defined later."""
    watched: set[Call] = set()

    def watch_class(kind: Any) -> None:
        original = inspect.getattr_static(kind, "training_step", None)
        if not inspect.isfunction(original) or original in watched:
            return

        @functools.wraps(original)
        def training_step(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(self, *args, **kwargs)
            return on_step(original, self, args, kwargs)

        watched.add(training_step)
        kind.training_step = training_step

    def on_subclass(kind: Any, **options: Any) -> None:
        super(torch.nn.Module, kind).__init_subclass__(**options)
        watch_class(kind)

    torch.nn.Module.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]
    for kind in _subclasses(torch.nn.Module):
        watch_class(kind)
