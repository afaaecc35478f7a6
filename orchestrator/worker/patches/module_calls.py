"""Sees every call of a module, with its keyword arguments.

torch's global hooks see no keyword arguments and split compiled graphs. This steps aside while a graph is traced.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from orchestrator.worker.patches import find

Call = Callable[..., Any]

_graph_task = find("torch", "_C._current_graph_task_id")
_transformed = find("torch", "_C._are_functorch_transforms_active")
_without_dispatch_modes = find("torch.utils._python_dispatch", "_disable_current_modes")


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides twinrun's own operators from autograd, and from selective checkpointing, which counts those of a pass."""
    with torch.no_grad(), _without_dispatch_modes():
        yield


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def watch(on_call: Callable[[Call, torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    original = torch.nn.Module.__call__

    def call(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or _transformed():
            return original(self, *args, **kwargs)
        return on_call(original, self, args, kwargs)

    torch.nn.Module.__call__ = call  # type: ignore[method-assign]
