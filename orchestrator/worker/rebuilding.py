"""Tells a model that a script has built again, to resume with, from a further model that it trains."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from orchestrator.worker.finding import alive, is_bystander, outermost
from orchestrator.worker.model_view import ModelView, Place
from orchestrator.worker.patches import around

_ById = WeakValueDictionary[int, torch.nn.Module]


class Rebuilding:
    """A model takes another's place if it has the same tensors, an optimizer holds them, and it was built or loaded
    after training began."""

    def __init__(self) -> None:
        self._from_the_start: _ById | None = None
        self._loaded: _ById = WeakValueDictionary()
        self._assigned: _ById = WeakValueDictionary()  # those that a load has given new tensors
        self._called: set[torch.nn.Module] = set()  # since an optimizer last stepped

    def attach(self) -> None:
        around("torch.nn", "Module.load_state_dict", self._load)

    def _load(self, original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._from_the_start is not None:
            self._loaded[id(module)] = module
            if kwargs.get("assign") or any(args[2:]):
                self._assigned[id(module)] = module
        return original(module, *args, **kwargs)

    def optimizer_stepped(self) -> None:
        self._called.clear()
        if self._from_the_start is None:
            self._from_the_start = WeakValueDictionary({id(module): module for module in alive(torch.nn.Module)})

    def _with_new_tensors(self, view: ModelView) -> list[tuple[Place, torch.nn.Module]]:
        if not self._assigned:
            return []
        assigned = [module for module in self._assigned.values() if module in view.modules]
        self._assigned.clear()
        found = [(place, root) for place, root in view.models.items() if not set(root.modules()).isdisjoint(assigned)]
        return [(place, root) for place, root in found if place in view.places_for(root)]

    def _built_again(self, view: ModelView, module: torch.nn.Module) -> list[tuple[Place, torch.nn.Module]]:
        if self._from_the_start is None or module in view.modules:
            return []
        root = outermost(module)
        was_loaded = any(id(part) in self._loaded for part in root.modules())
        if (id(root) in self._from_the_start and not was_loaded) or is_bystander(root, in_doubt=True):
            return []
        idle = [place for place in view.places_for(root) if self._called.isdisjoint(view.models[place].modules())]
        # Of several models of one shape, each takes the first place whose model was built before it.
        idle.sort(key=lambda place: id(view.models[place]) not in (self._from_the_start or ()))
        return [(place, root) for place in idle[:1]]

    def successors(self, view: ModelView, called: torch.nn.Module) -> list[tuple[Place, torch.nn.Module]]:
        """The models that take over a place in the view, now that training calls this module."""
        found = [*self._with_new_tensors(view), *self._built_again(view, called)]
        self._called.add(called)
        return found
