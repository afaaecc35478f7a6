"""Replaces functions of the `torch` namespace, which torch itself knows by their identity."""

from collections.abc import Callable, Iterable
from typing import Any

from orchestrator.worker.patches import around, find


def around_each(names: Iterable[str], wrapper: Callable[..., Any], module: str = "torch") -> None:
    """`around` for each name, after which `with torch.device(...)` and TorchScript still know the function."""
    find("torch.utils._device", "_device_constructors")()  # it keeps its first answer, which must hold the originals
    register_builtin = find("torch.jit._builtins", "_register_builtin")
    for name in names:
        operator = f"aten::{name}"
        register_builtin(find(module, name), operator)
        around(module, name, wrapper)
        register_builtin(find(module, name), operator)
