"""Follows a training script from outside: finds its models, and tells micro-batches and steps apart.

A step ends at the first training forward or backward pass after an optimizer has stepped, or when the script ends.
A micro-batch begins with each call of the module that training called first.
"""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from orchestrator.record import files
from orchestrator.worker.adapters import fsdp_state
from orchestrator.worker.controls.perturbation import Perturbation
from orchestrator.worker.controls.start_weights import load_weights, save_weights
from orchestrator.worker.facts import Facts
from orchestrator.worker.finding import Finder, outermost
from orchestrator.worker.model_view import ModelView, held_by
from orchestrator.worker.patches import grad_scaler, module_calls, ring_attention, top_k, training_calls
from orchestrator.worker.patches.ring_attention import SequenceShard
from orchestrator.worker.probe.batch import named_inputs, tensors_in
from orchestrator.worker.probe.recorder import Recorder


class StopTraining(BaseException):
    """Stops a script that has taken the steps that were asked for. `except Exception` lets it through."""


def _overflowed(optimizer: torch.optim.Optimizer) -> bool:
    """A gradient scaler calls a fused optimizer all the same, and lets it skip the step."""
    return bool(getattr(optimizer, "found_inf", False))


class Tracker:
    def __init__(self, spec: dict[str, Any], folder: Path, rank: int, baseline: Path) -> None:
        """`baseline` is the folder of the run whose initial weights this one may be given."""
        self.facts = Facts()
        self.losses: list[float | None] = []  # this rank's share, as backward saw it
        self._spec, self._folder, self._rank, self._baseline = spec, folder, rank, baseline
        self._is_script = spec["side"]["recipe"]["name"] == "script"
        self._steps_before = spec["first_step"] - 1
        done = self._steps_before * spec["side"]["train"]["grad_accum"]
        self._noise = Perturbation(**spec["noise"], micro_batches_done=done) if spec["noise"] else None
        self._optimizers: dict[torch.optim.Optimizer, None] = {}
        self._model: ModelView | None = None
        self._entry: torch.nn.Module | None = None
        self._known = 0  # how many of the view's tensors have had their initial weights taken
        self._recorder: Recorder | None = None
        self._sequence: SequenceShard | None = None
        self._running: list[str] = []  # the modules whose forward pass is under way, outermost first
        self._in_other_model = False
        self._finder = Finder(expects_bystanders=self._is_script)
        self._loss_scale: torch.Tensor | float = 1.0
        self._begin_step()
        module_calls.watch(self._on_call)
        ring_attention.watch(self._on_split, self.facts.ring)
        top_k.watch(self._on_choice)
        grad_scaler.watch(self._on_scale, self._on_scaler_update)
        training_calls.watch(
            on_backward=self._on_backward,
            on_clip=self._on_clip,
            before_step=self._before_optimizer,
            after_step=self._after_optimizer,
        )

    def _begin_step(self) -> None:
        self._micro_batches, self._synced, self._backward_passes = 0, 0, 0
        self._clipped, self._stepped = False, False
        self._loss_shares: list[torch.Tensor] = []

    @property
    def _step(self) -> int:
        return self._steps_before + len(self.losses) + 1

    def _end_step(self, *, last: bool = False) -> None:
        """A script may change its weights after the optimizer. What it does after its last step is no training."""
        if not self._stepped:
            return
        if self._recorder:
            self._recorder.end_step(self._step, look_again=self._is_script and not last)
        self.facts.step(self._step, micro_batches=self._micro_batches, synced=self._synced, clipped=self._clipped)
        self.facts.seen["backward_passes"].add(self._backward_passes)
        self.losses.append(sum(share.item() for share in self._loss_shares) if self._loss_shares else None)
        self._begin_step()

    def _go_on(self) -> None:
        self._end_step()
        if self._spec["stop_at"] and self._step > self._spec["stop_at"]:
            raise StopTraining

    def finish(self) -> None:
        self._end_step(last=True)
        self.facts.loss_digest = zlib.crc32(repr(self.losses).encode())
        if self._recorder and self._spec["last_step"] < self._spec["side"]["train"]["steps"]:
            self._recorder.optimizer_state("saved", self._optimizers)

    def _on_call(self, call: module_calls.Call, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if self._in_other_model:
            return call(module, *args, **kwargs)
        if self._running or module_calls.in_backward():
            return self._inner_call(call, module, args, kwargs)
        if model := self._model_in_training(module):
            self.facts.draws.forward_begins()
            if module is self._entry:
                self._begin_micro_batch(module, args, kwargs)
            output = self._inner_call(call, module, args, kwargs)
            for tensor in tensors_in(output).values():
                self.facts.computed_on(tensor.device)
            if self._recorder:
                self._recorder.output("output", model.name_of(module) or "output", output)
            return output
        self._in_other_model = True
        try:
            return call(module, *args, **kwargs)
        finally:
            self._in_other_model = False

    def _model_in_training(self, module: torch.nn.Module) -> ModelView | None:
        if not torch.is_grad_enabled():
            return None
        untrained = self._step == 1 and not self._backward_passes
        if self._model and untrained and self._model.outdated_by(module):  # that was a trial before the real set-up
            self._model = None
            self._begin_step()
        known = self._model is not None and module in self._model.modules
        if not (known or self._finder.is_trained(module, first=self._model is None)):
            return None
        self._go_on()
        if self._model is None:
            self._model = ModelView(outermost(module), self._spec["side"]["recipe"]["rename"])
            self._entry, self._known = module, 0
            self._recorder = Recorder(self._model, self._folder, self._rank) if self._spec["probe"] else None
            self._take_initial_weights(self._model)
            if self._is_script:
                self.facts.before_training(self._model)
            self.facts.model(self._model)
        elif not known:
            self._model.add_model(outermost(module))
            self._take_initial_weights(self._model)
        if self._model.name_of(module) == self._model.name_of(self._entry):  # with or without its wrapper
            self._entry = module
        return self._model

    def _take_initial_weights(self, model: ModelView) -> None:
        if self._known == len(model.parameters):
            return
        names, self._known = list(model.parameters)[self._known :], len(model.parameters)
        if self._spec["start_weights"] == "save":
            save_weights(model, names, self._folder / files.START_WEIGHTS, self._rank)
        elif self._spec["start_weights"] == "load":
            load_weights(model, names, self._baseline / files.START_WEIGHTS)
        if self._recorder:
            self._recorder.initial_weights()

    def _begin_micro_batch(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._micro_batches += 1
        self._synced += fsdp_state.reduces_gradients(module)
        if self._rank == 0:
            files.write_bytes(self._folder / files.PROGRESS, str(self._step).encode())
        inputs = named_inputs(args, kwargs)
        if inputs:
            self.facts.seen["micro_batch"].add(len(next(iter(inputs.values()))))
        if self._noise:
            self._noise.next_micro_batch()
        if self._recorder:
            self._recorder.batch(inputs, self._sequence)
        self._sequence = None

    @contextlib.contextmanager
    def _inside(self, name: str, *, recomputed: bool) -> Iterator[None]:
        self._running.append(name)
        try:
            with self.facts.draws.watching(name) if self._step == 1 and not recomputed else contextlib.nullcontext():
                yield
        finally:
            self._running.pop()

    def _inner_call(self, call: module_calls.Call, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        name = self._model.module_names.get(module, "") if self._model else ""
        if recomputed := module_calls.in_backward():
            self.facts.recomputed(module, outermost=not self._running)
        with self._inside(name, recomputed=recomputed):
            output = call(module, *args, **kwargs)
        if self._model is None or module not in self._model.module_names:
            return output
        if self._noise and (not module._modules or module._parameters or isinstance(module, torch.jit.ScriptModule)):
            output = self._noise.output(name, output)
        if not recomputed:
            self.facts.output(module, name, output)
            if self._recorder and name:
                self._recorder.output("module", name, output)
        return output

    def _on_choice(self, scores: torch.Tensor, result: Any) -> Any:
        if not self._running:
            return result
        if self._noise:
            result = self._noise.choice(scores, result)
        if self._recorder and not module_calls.in_backward():
            self._recorder.routing(self._running[-1], scores, result.indices)
        return result

    def _on_split(self, shard: SequenceShard) -> None:
        self._sequence = shard

    def _on_backward(self, roots: list[torch.Tensor]) -> None:
        if module_calls.in_backward():
            return
        self._go_on()
        self.facts.draws.backward_begins()
        self._backward_passes += 1
        losses = (loss.to_local() if isinstance(loss, DTensor) else loss for loss in roots if loss.numel() == 1)
        self._loss_shares += [loss.detach().double() / self._loss_scale for loss in losses]

    def _on_scale(self, scale: torch.Tensor) -> None:
        self._loss_scale = scale.reshape(())

    def _on_scaler_update(self) -> None:
        """A step whose gradients overflowed was not taken, and is left out of the record."""
        self._loss_scale = 1.0
        if self._backward_passes and not self._stepped:
            self.facts.skipped_before.append(self._step)
            self._begin_step()
            if self._recorder:
                self._recorder.begin_step()

    def _on_clip(self, kind: str) -> None:
        self.facts.seen["clipped_by"].add(kind)
        if self._recorder and not self._clipped:
            self._recorder.before_clipping()
        self._clipped = True

    def _before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._model is None or _overflowed(optimizer):
            return
        self.facts.seen["optimizers"].add(type(optimizer).__name__.lower())
        self.facts.counts["optimizer_steps_in_backward"] += module_calls.in_backward()
        first_use = optimizer not in self._optimizers
        self._optimizers[optimizer] = None
        self._model.add_loose(held_by(optimizer))
        self._take_initial_weights(self._model)
        if self._recorder:
            if first_use and self._steps_before:
                self._recorder.optimizer_state("loaded", [optimizer])
            self._recorder.before_optimizer(optimizer)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if _overflowed(optimizer):
            return
        self._stepped = self._model is not None
        self.facts.counts["steps_of_no_model"] += not self._stepped
        if self._model and self._is_script:
            self.facts.after_step(self._model, optimizer)
        if self._recorder:
            self._recorder.after_optimizer(optimizer)
