"""Tells the models that a script trains from the other modules that it calls."""

import gc
import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from orchestrator.worker.adapters import ADAPTERS
from orchestrator.worker.collector import thawed
from orchestrator.worker.model_view import held_by


def alive(kind: type) -> list[Any]:
    with thawed():
        return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _held_by_optimizers() -> set[int]:
    return {id(tensor) for found in alive(torch.optim.Optimizer) for tensor in held_by(found)}


def is_bystander(module: torch.nn.Module, *, in_doubt: bool) -> bool:
    """Whether no optimizer holds any of this model, as with a teacher that was not frozen."""
    if any(adapter.trains(outermost(module)) for adapter in ADAPTERS):
        return False
    if not (held := _held_by_optimizers()):
        return in_doubt
    return not any(id(parameter) in held for parameter in outermost(module).parameters())


def outermost(module: torch.nn.Module) -> torch.nn.Module:
    """The whole model of which this is a part. A script may call the parts itself, or the model's `forward`."""
    modules, seen = alive(torch.nn.Module), {id(module)}
    while parents := [
        found
        for found in modules
        if id(found) not in seen and any(child is module for child in vars(found).get("_modules", {}).values())
    ]:
        module = max(parents, key=lambda parent: len(list(parent.modules())))
        seen.add(id(module))
    return module


class Finder:
    """Looking through all live objects is slow, so it does that once for a module."""

    def __init__(self, *, expects_bystanders: bool) -> None:
        self._expects_bystanders = expects_bystanders
        self._bystanders: WeakKeyDictionary[torch.nn.Module, bool] = WeakKeyDictionary()
        self._frozen: WeakSet[torch.nn.Module] = WeakSet()

    def is_trained(self, module: torch.nn.Module, *, first: bool) -> bool:
        """Whether this call is one of training. The `first` part of a model that a script calls may be frozen."""
        trainable = {parameter.requires_grad for parameter in module.parameters()}
        in_helper_thread = threading.current_thread() is not threading.main_thread()
        if trainable and (in_helper_thread or (self._expects_bystanders and not module.training)):
            if module not in self._bystanders:
                self._bystanders[module] = is_bystander(module, in_doubt=in_helper_thread)
            if self._bystanders[module]:
                return False
        if first and trainable == {False} and module not in self._frozen:
            self._frozen.add(module)
            return any(parameter.requires_grad for parameter in outermost(module).parameters())
        return True in trainable
