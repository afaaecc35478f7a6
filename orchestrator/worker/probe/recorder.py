"""Writes one file for each step of one rank. It only reads tensors, and never talks to another rank."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from orchestrator.record import files
from orchestrator.record.tensor_file import write_tensors
from orchestrator.worker.model_view import ModelView, dtype_name, held_by
from orchestrator.worker.patches.module_calls import unrecorded
from orchestrator.worker.patches.ring_attention import SequenceShard
from orchestrator.worker.probe.activations import Activations
from orchestrator.worker.probe.batch import Batch, tensors_in
from orchestrator.worker.probe.shards import Part, summarise
from orchestrator.worker.probe.sketch import BUCKETS, Summary

# The model's output decides verdicts. Modules and routers only explain them, and need less room.
_BUCKETS = {"output": BUCKETS, "module": 61, "routing": 61}


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    with torch.no_grad(), unrecorded():
        yield


class Recorder:
    def __init__(self, model: ModelView, folder: Path, rank: int) -> None:
        self._model, self._folder, self._rank = model, folder, rank
        self._initial: dict[str, Part] = {}
        self.begin_step()

    def initial_weights(self) -> None:
        """Call whenever the view has gained tensors, before an optimizer has changed them."""
        parameters = self._model.parameters
        self._initial |= self._weights(name for name in parameters if name not in self._initial)
        described = {
            name: {
                "shape": list(found.shape),
                "dtype": dtype_name(found.dtype),
                "trainable": found.holder.requires_grad,
            }
            for name, found in parameters.items()
        }
        self._write(0, self._table("weights", self._initial), {"parameters": described, "aliases": self._model.aliases})

    def begin_step(self) -> None:
        self._parts: dict[str, dict[str, Part]] = {"gradient": {}, "clipping": {}, "weights": {}}
        self._activations = {quantity: Activations(buckets) for quantity, buckets in _BUCKETS.items()}
        self._rates: dict[str, float] = {}
        self._hashes: list[torch.Tensor] = []
        self._batch: Batch | None = None
        self._batch_notes: dict[str, Any] = {"inputs": [], "sequence_ranks": []}
        self._micro_batches = 0
        self._routers: list[str] = []

    def batch(self, inputs: dict[str, torch.Tensor], sequence: SequenceShard | None) -> None:
        self._micro_batches += 1
        self._routers = []
        with _aside():
            self._batch = Batch(inputs, sequence) if inputs else None
        if self._batch and self._batch_notes["inputs"] in ([], list(inputs)):
            self._hashes.append(self._batch.hashes)
            self._batch_notes = {"inputs": list(inputs), "sequence_ranks": sequence.ranks if sequence else []}

    def output(self, quantity: str, name: str, output: Any) -> None:
        if self._batch is None:
            return
        with _aside():
            for tensor in tensors_in(output).values():
                if tensor.is_floating_point() and (tokens := self._batch.by_token(tensor)) is not None:
                    self._activations[quantity].add(name, self._batch, tokens)
                    return

    def routing(self, module: str, scores: torch.Tensor, indices: torch.Tensor) -> None:
        with _aside():
            if (
                self._batch
                and (tokens := self._batch.by_token(scores)) is not None
                and len(tokens) == self._batch.tokens
            ):
                name = f"{module} (top {indices.shape[-1]}, call {self._routers.count(module) + 1})"
                self._routers.append(module)
                finite = tokens.nan_to_num(neginf=0.0)  # routers mask experts out with -inf
                self._activations["routing"].add(name, self._batch, finite, indices.reshape(len(tokens), -1))

    def _gradients(self, names: Iterable[str], *, hashed: bool) -> dict[str, Part]:
        with _aside():
            found = ((name, self._model.parameters[name].gradient()) for name in names)
            return {name: summarise(gradient, hashed=hashed) for name, gradient in found if gradient is not None}

    def _weights(self, names: Iterable[str]) -> dict[str, Part]:
        with _aside():
            return {name: summarise(self._model.parameters[name].weight(), hashed=True) for name in names}

    def before_clipping(self) -> None:
        self._parts["gradient"] |= self._gradients(self._model.parameters, hashed=True)

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        held = {
            name: float(group["lr"])
            for group in optimizer.param_groups
            for name in self._model.names_of(group["params"])
        }
        self._rates |= held
        # An optimizer that holds none of the model's parameters is a fault to be seen, with the gradients intact.
        trains = any(self._model.parameters[name].gradient() is not None for name in held)
        names = list(held if trains else self._model.parameters)
        unclipped = self._gradients([name for name in names if name not in self._parts["gradient"]], hashed=True)
        applied = unclipped | self._gradients([name for name in names if name not in unclipped], hashed=False)
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # a fused step that unscales by itself
            for part in applied.values():
                part.summary.sketch /= scale
                part.summary.squares /= scale.double() ** 2
        self._parts["gradient"] |= unclipped
        self._parts["clipping"] |= applied

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._parts["weights"] |= self._weights(self._model.names_of(held_by(optimizer)))

    def end_step(self, step: int, *, look_again: bool) -> None:
        if look_again:
            self._parts["weights"] = {}
        self._parts["weights"] |= self._weights(self._model.parameters.keys() - self._parts["weights"].keys())
        # A model that is not trained in this step may hold any gradients, as a GAN's critic does.
        if self._model.others:
            self._parts["gradient"] = {
                name: part for name, part in self._parts["gradient"].items() if name in self._rates
            }
        rates = [self._rates.get(name, math.nan) for name in self._model.parameters]
        tensors = self._table("gradient") | self._table("clipping") | self._table("weights")
        tensors["lr"] = torch.tensor(rates, dtype=torch.float64)
        tensors["batch"] = torch.cat(self._hashes) if self._hashes else torch.zeros(0, 0, dtype=torch.int64)
        notes = dict(self._batch_notes)
        for quantity, activations in self._activations.items():
            table, notes[quantity] = activations.table(self._micro_batches)
            tensors |= {f"{quantity}.{field}": value for field, value in table.items()}
        self._write(step, tensors, notes)
        self.begin_step()

    def optimizer_state(self, moment: str, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """For comparing what was saved with what was loaded."""
        states = {holder: state for optimizer in optimizers for holder, state in optimizer.state.items()}
        found: dict[str, dict[str, Part]] = {}
        with _aside():
            for name, parameter in self._model.parameters.items():
                for key, value in states.get(parameter.holder, {}).items():
                    if value is not None:
                        found.setdefault(key, {})[name] = summarise(
                            parameter.state(torch.as_tensor(value)), hashed=True
                        )
        tensors = {field: value for key in found for field, value in self._table(key, found[key]).items()}
        self._write(moment, tensors, {"keys": sorted(found)})

    def _table(self, quantity: str, found: dict[str, Part] | None = None) -> dict[str, torch.Tensor]:
        absent = Part(Summary.empty(torch.device("cpu")), region=0, share=0.0)
        parts = [(found or self._parts[quantity]).get(name, absent) for name in self._model.parameters]
        return {
            **{
                f"{quantity}.{field}": torch.stack([getattr(part.summary, field).cpu() for part in parts])
                for field in ("sketch", "squares", "bits")
            },
            f"{quantity}.region": torch.tensor([part.region for part in parts]),
            f"{quantity}.share": torch.tensor([part.share for part in parts], dtype=torch.float64),
        }

    def _write(self, step: int | str, tensors: dict[str, torch.Tensor], notes: dict[str, Any]) -> None:
        write_tensors(self._folder / files.rank_step(self._rank, step), tensors, notes)
