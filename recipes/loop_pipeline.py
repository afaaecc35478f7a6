"""Runs a rank's stages with `torch.distributed.pipelining`, and does what its schedules leave to the loop."""

from typing import Any

import torch
import torch.distributed as dist
from lm_data import Row
from lm_model import DTYPES, local
from loop_sharding import distribute, per_head_modules
from loop_stages import Stage
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

_INTERLEAVED_STAGES = 2  # of a rank


def pipeline_mesh(layout: dict[str, Any], device: torch.device) -> DeviceMesh:
    """With accelerate's names for the axes, whose own mesh has none for a pipeline."""
    sizes = {"pp": layout["pp"], "dp_replicate": layout["dp_replicate"], "dp_shard_cp": layout["dp_shard"]}
    sizes = {axis: size for axis, size in (sizes | {"tp": layout["tp"]}).items() if size > 1}
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Pipeline:
    def __init__(self, whole: Any, mesh: DeviceMesh, settings: dict[str, Any], device: torch.device) -> None:
        layout, train = settings["side"]["parallelism"], settings["side"]["train"]
        self._layout, self._mesh, self._device = layout, mesh, device
        self.group = mesh["pp"].get_group()
        count = layout["pp"] * (_INTERLEAVED_STAGES if layout["pp_schedule"] == "interleaved_1f1b" else 1)
        dtype = DTYPES[train["precision"]]
        autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
        own = range(mesh["pp"].get_local_rank(), count, layout["pp"])
        self.stages = [Stage(whole, index, count, autocast) for index in own]
        self._per_head = [module for stage in self.stages for module in per_head_modules(stage.model, layout)]
        self.models = torch.nn.ModuleList(
            distribute(stage.model, mesh, settings, device, syncing=lambda: False) for stage in self.stages
        )
        for stage in self.stages:
            stage.feed_first_layer()
        scheduled = [
            PipelineStage(model, index, count, device, group=self.group)
            for index, model in zip(own, self.models, strict=True)
        ]
        self.schedule = self._build_schedule(scheduled, train["grad_accum"])

    def _build_schedule(self, stages: list[PipelineStage], micro_batches: int) -> Any:
        """Each loss is already divided by the tokens of the whole step, so the gradients are not scaled again."""
        if self._layout["pp_schedule"] == "interleaved_1f1b":
            return ScheduleInterleaved1F1B(list(stages), micro_batches, self.loss, scale_grads=False)
        kind = ScheduleGPipe if self._layout["pp_schedule"] == "gpipe" else Schedule1F1B
        return kind(stages[0], micro_batches, self.loss, scale_grads=False)

    def loss(self, output: tuple[torch.Tensor, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        """Ranks average their gradients, so each multiplies its share of the loss by their number."""
        return output[1] * int(self._layout["dp_replicate"] * self._layout["dp_shard"])

    def run(self, batches: list[Row], tokens: int) -> torch.Tensor:
        """Leaves the step's gradients. Returns the sum of this rank's losses, which only the last stage has."""
        rows = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        losses: list[torch.Tensor] = []
        self.schedule.step(
            **rows, num_items_in_batch=tokens, target=rows["labels"], losses=losses, return_outputs=False
        )
        for module in self._per_head:
            for parameter in module.parameters():
                if parameter.grad is not None:
                    dist.all_reduce(local(parameter.grad), group=self._mesh["tp"].get_group())
        self.sum_tied_gradients()
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self._device))

    def sum_tied_gradients(self) -> None:
        for stage in self.stages:
            if (weight := stage.tied_weight) is not None and weight.grad is not None:
                peer = dist.get_global_rank(self.group, 0 if stage.is_last else self.group.size() - 1)
                ours = local(weight.grad)
                sent = ours.to(self._device)  # from main memory, where FSDP offloads
                received = torch.empty_like(sent)
                exchange = (
                    dist.P2POp(dist.isend, sent, peer, self.group),
                    dist.P2POp(dist.irecv, received, peer, self.group),
                )
                for request in dist.batch_isend_irecv(list(exchange)):
                    request.wait()
                ours += received.to(ours.device)

    def is_copy(self, parameter: torch.Tensor) -> bool:
        """Whether the first stage has this weight too, and counts it in the gradient norm."""
        return self.stages[-1].is_last and parameter is self.stages[-1].tied_weight

    def total_norm(self, own: torch.Tensor) -> torch.Tensor:
        """The norm of all stages' gradients, from that of this rank's stages."""
        squares = own.to(self._device).float().square()
        dist.all_reduce(squares, group=self.group)
        return squares.sqrt().to(own)
