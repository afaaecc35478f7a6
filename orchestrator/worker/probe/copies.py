"""Sketches a script's averaged copies of its weights, as training leaves them."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from orchestrator.record import files
from orchestrator.record.holdings import HeldTensor, Holding, write_holdings
from orchestrator.worker.copy_search import Copy, find_copies
from orchestrator.worker.model_view import ModelView, held_by
from orchestrator.worker.observer import Observer
from orchestrator.worker.patches import around
from orchestrator.worker.patches.module_calls import unrecorded
from orchestrator.worker.probe.shards import summarise
from orchestrator.worker.seat import Seat
from orchestrator.worker.steps import StepTally

_SEARCH_GAP = 4  # a search goes through all live objects, so each waits this many times as long as the last


def _sketched(copy: Copy) -> Holding:
    holding = Holding(name=copy.name)
    try:
        with unrecorded():
            for key, parameter in copy.parameters().items():
                part, dtype = summarise(parameter.weight(), hashed=False), str(parameter.dtype).removeprefix("torch.")
                shape = list(parameter.shape)
                holding.tensors[key] = HeldTensor(shape=shape, dtype=dtype, region=part.region, share=part.share)
                holding.sketches[key] = part.summary.sketch.cpu()
    except Exception:  # training does not use it, so it may be in any state
        return Holding(name=copy.name, unreadable=True)
    return holding


def _has_moved(first: Holding, last: Holding) -> bool:
    same_parts = (key for key, tensor in last.tensors.items() if first.tensors.get(key) == tensor)
    return last.unreadable or any(not first.sketches[key].equal(last.sketches[key]) for key in same_parts)


class Copies(Observer):
    def __init__(self, folder: Path, seat: Seat) -> None:
        self._folder, self._seat = folder, seat
        self._model: ModelView | None = None
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._copies: list[Copy] = []
        self._first: dict[tuple[str, int], Holding] = {}  # by name, and number among those of that name
        self._step, self._next_search, self._outdated = 1, 1, False
        around("torch.nn", "Module.load_state_dict", self._load)

    def model_found(self, model: ModelView) -> None:
        self._model = model

    def _load(self, original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A script that resumes may build its copies again."""
        known = [
            part for copy in self._copies if isinstance(copy.holder, torch.nn.Module) for part in copy.holder.modules()
        ]
        self._outdated = self._outdated or (bool(self._copies) and not any(part is module for part in known))
        return original(module, *args, **kwargs)

    def _search(self, model: ModelView) -> list[Copy]:
        roots = (root.parameters() for root in model.models.values())
        trained = [[one for one in group if one.requires_grad] for group in (*roots, *map(held_by, self._optimizers))]
        groups = [Counter(model.parameters[name].shape for name in model.names_of(group)) for group in trained]
        own_state = {id(state) for optimizer in self._optimizers for state in optimizer.state.values()}
        return find_copies(model, [group for group in groups if group], own_state)

    def _numbered(self) -> dict[tuple[str, int], Copy]:
        names = [copy.name for copy in self._copies]
        return {(copy.name, names[:place].count(copy.name)): copy for place, copy in enumerate(self._copies)}

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.add(optimizer)
        if self._model and (self._outdated or self._step >= self._next_search):
            self._copies = []  # so that those which the script has let go are freed
            self._copies, self._outdated = self._search(self._model), False
            self._next_search = _SEARCH_GAP * self._step
            self._first |= {key: _sketched(copy) for key, copy in self._numbered().items() if key not in self._first}

    def step_ended(self, step: StepTally, *, last: bool) -> None:
        self._step += 1

    def training_ended(self) -> None:
        if not (self._model and self._step > 1):
            return
        earlier = {id(copy.holder) for copy in self._copies}
        followed = {copy.name for copy in self._copies if copy.namespace}
        found = self._search(self._model)
        self._copies += [copy for copy in found if id(copy.holder) not in earlier and copy.name not in followed]
        holdings = []
        for key, copy in self._numbered().items():
            holding = _sketched(copy)
            holding.moved = _has_moved(self._first[key], holding) if key in self._first else None
            holdings.append(holding)
        write_holdings(self._folder / files.rank_copies(self._seat.rank), holdings)
