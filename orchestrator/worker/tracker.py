"""Follows a training script from outside: finds its model, and tells micro-batches and steps apart.

A step ends at the first training forward pass after an optimizer has stepped, or when the script ends.
"""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from orchestrator.record import files
from orchestrator.worker.facts import Facts
from orchestrator.worker.model_view import ModelView
from orchestrator.worker.noise import Perturbation
from orchestrator.worker.patches import fsdp_state, module_calls, ring_attention, top_k, training_calls
from orchestrator.worker.patches.ring_attention import SequenceShard
from orchestrator.worker.probe.batch import named_inputs, tensors_in
from orchestrator.worker.probe.recorder import Recorder


class Tracker:
    def __init__(self, spec: dict[str, Any], folder: Path, rank: int) -> None:
        self.facts = Facts()
        self.losses: list[float] = []  # this rank's share, as backward saw it
        self._folder, self._rank, self._probed = folder, rank, spec["probe"]
        self._steps_before = spec["first_step"] - 1
        self._saves = spec["last_step"] < spec["side"]["train"]["steps"]
        done = self._steps_before * spec["side"]["train"]["grad_accum"]
        self._noise = Perturbation(**spec["noise"], micro_batches_done=done) if spec["noise"] else None
        self._optimizers: dict[torch.optim.Optimizer, None] = {}
        self._model: ModelView | None = None
        self._recorder: Recorder | None = None
        self._sequence: SequenceShard | None = None
        self._running: list[str] = []  # the modules whose forward pass is under way, outermost first
        self._in_other_model = False
        self._begin_step()
        module_calls.watch(self._on_call)
        ring_attention.watch(self._on_split, self.facts.ring)
        top_k.watch(self._on_choice)
        training_calls.watch(
            on_backward=self._on_backward,
            on_clip=self._on_clip,
            before_step=self._before_optimizer,
            after_step=self._after_optimizer,
        )

    def _begin_step(self) -> None:
        self._micro_batches, self._synced, self._clipped, self._stepped = 0, 0, False, False
        self._loss_shares: list[torch.Tensor] = []

    @property
    def _step(self) -> int:
        return self._steps_before + len(self.losses) + 1

    def _end_step(self) -> None:
        if not self._stepped:
            return
        if self._recorder:
            self._recorder.end_step(self._step)
        self.facts.step(self._step, micro_batches=self._micro_batches, synced=self._synced, clipped=self._clipped)
        self.losses.append(sum(share.item() for share in self._loss_shares))
        self._begin_step()

    def finish(self) -> None:
        self._end_step()
        if self._recorder and self._saves:
            self._recorder.optimizer_state("saved", self._optimizers)

    def _on_call(self, call: module_calls.Call, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if self._in_other_model:
            return call(module, *args, **kwargs)
        if self._running or module_calls.in_backward():
            return self._inner_call(call, module, args, kwargs)
        if self._is_training_model(module):
            self._begin_micro_batch(module, args, kwargs)
            output = self._inner_call(call, module, args, kwargs)
            for tensor in tensors_in(output).values():
                self.facts.computed_on(tensor.device)
            if self._recorder:
                self._recorder.output("output", "output", output)
            return output
        self._in_other_model = True
        try:
            return call(module, *args, **kwargs)
        finally:
            self._in_other_model = False

    def _is_training_model(self, module: torch.nn.Module) -> bool:
        if not torch.is_grad_enabled():
            return False
        if self._model is None and any(parameter.requires_grad for parameter in module.parameters()):
            self._model = ModelView(module)
            self._recorder = Recorder(self._model, self._folder, self._rank) if self._probed else None
            self.facts.model(self._model)
        return self._model is not None and module is self._model.root

    def _begin_micro_batch(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._end_step()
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

    def _inner_call(self, call: module_calls.Call, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        name = self._model.module_names.get(module, "") if self._model else ""
        self._running.append(name)
        try:
            output = call(module, *args, **kwargs)
        finally:
            self._running.pop()
            if recomputed := module_calls.in_backward():  # which may stop early, by an exception
                self.facts.recomputed(module, outermost=not self._running)
        if self._model is None or module not in self._model.module_names:
            return output
        if self._noise and not module._modules:
            output = self._noise.output(name, output)
        if not recomputed:
            self.facts.output(module, output)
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

    def _on_backward(self, loss: torch.Tensor) -> None:
        if loss.numel() == 1 and not module_calls.in_backward():
            self._loss_shares.append((loss.to_local() if isinstance(loss, DTensor) else loss).detach())

    def _on_clip(self, kind: str) -> None:
        self.facts.seen["clipped_by"].add(kind)
        if self._recorder and not self._clipped:
            self._recorder.before_clipping()
        self._clipped = True

    def _before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._model is None:
            return
        self.facts.seen["optimizers"].add(type(optimizer).__name__.lower())
        self.facts.counts["optimizer_steps_in_backward"] += module_calls.in_backward()
        first_use = optimizer not in self._optimizers
        self._optimizers[optimizer] = None
        if self._recorder:
            if first_use and self._steps_before:
                self._recorder.optimizer_state("loaded", [optimizer])
            self._recorder.before_optimizer(optimizer)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepped = self._model is not None
        if self._recorder:
            self._recorder.after_optimizer(optimizer)
