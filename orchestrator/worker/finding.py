"""Tells the models that a script trains from the other modules that it calls."""

import gc
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from orchestrator.worker.model_view import held_by


def _alive(kind: type) -> list[Any]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _is_bystander(module: torch.nn.Module) -> bool:
    """Whether this is a model that others are trained beside, such as a teacher that was not frozen."""
    held = {id(tensor) for found in _alive(torch.optim.Optimizer) for tensor in held_by(found)}
    return bool(held) and not any(id(parameter) in held for parameter in outermost(module).parameters())


def outermost(module: torch.nn.Module) -> torch.nn.Module:
    """The whole model of which this is a part. A script may call the parts itself, or the model's `forward`."""
    alive, seen = _alive(torch.nn.Module), {id(module)}
    while parents := [
        found
        for found in alive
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
        """The `first` part of a model that a script calls may be a frozen one."""
        trainable = {parameter.requires_grad for parameter in module.parameters()}
        if trainable and self._expects_bystanders and not module.training:
            if module not in self._bystanders:
                self._bystanders[module] = _is_bystander(module)
            if self._bystanders[module]:
                return False
        if first and trainable == {False} and module not in self._frozen:
            self._frozen.add(module)
            return any(parameter.requires_grad for parameter in outermost(module).parameters())
        return True in trainable
