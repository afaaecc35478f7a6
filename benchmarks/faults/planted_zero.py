"""The Trainer recipe with one fault planted in DeepSpeed: `planted_zero.py [the recipe's arguments] FAULT`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import stage_1_and_2
from transformers import Trainer

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from benchmarks.faults.planting import around, fault, import_recipe, train_with_fault
from benchmarks.faults.trainer_hooks import on

recipe = import_recipe("trainer")


def in_zero(trainer: Trainer, method: str, wrapper: Callable[..., Any]) -> None:
    """Wraps a method of DeepSpeed's optimizer, once that has been built."""
    on(trainer, "on_train_begin", lambda: around(trainer.deepspeed.optimizer, method, wrapper))


@fault
def one_partition_not_updated(trainer: Trainer) -> None:
    def step(original: Callable[[int], None], group: int) -> None:
        master = trainer.deepspeed.optimizer.single_partition_of_fp32_groups[group]
        before = master.detach().clone()
        original(group)
        if dist.get_rank() == 1 and group == 0:
            master.data.copy_(before)

    in_zero(trainer, "_optimizer_step", step)


@fault
def only_the_last_micro_batch_survives(trainer: Trainer) -> None:
    """Stage 2 reduces after every micro-batch, and what it has so far is overwritten instead of added to."""

    def epilogue(original: Callable[[], None]) -> None:
        original()
        if not trainer.deepspeed.is_gradient_accumulation_boundary():
            trainer.deepspeed.optimizer.all_grad_tensors.clear()

    in_zero(trainer, "independent_gradient_partition_epilogue", epilogue)


@fault
def clipping_by_one_partitions_norm(trainer: Trainer) -> None:
    def own_norm(original: Callable[[], torch.Tensor]) -> torch.Tensor:
        groups = trainer.deepspeed.optimizer.averaged_gradients.values()
        return torch.cat([gradient.float().flatten() for group in groups for gradient in group]).norm()

    in_zero(trainer, "scaled_global_norm", own_norm)


@fault
def updated_partitions_not_gathered(trainer: Trainer) -> None:
    stage_1_and_2.all_gather_dp_groups = lambda **_: None


@fault
def stage_3_sums_its_gradients(trainer: Trainer) -> None:
    def partition(original: Callable[..., Any], parameters: Any, gradients: list[torch.Tensor], **more: Any) -> Any:
        return original(parameters, [gradient * dist.get_world_size() for gradient in gradients], **more)

    in_zero(trainer, "partition_grads", partition)


@fault
def master_weights_lost_on_resuming(trainer: Trainer) -> None:
    """They are made again from the weights in low precision."""
    on(trainer, "on_train_begin", lambda: trainer.deepspeed.optimizer.refresh_fp32_params())


@fault
def master_weights_rounded_at_each_step(trainer: Trainer) -> None:
    def step(original: Callable[[], None]) -> None:
        original()
        trainer.deepspeed.optimizer.refresh_fp32_params()

    in_zero(trainer, "step", step)


@fault
def one_ranks_moments_lost_on_resuming(trainer: Trainer) -> None:
    def forget() -> None:
        for state in trainer.deepspeed.optimizer.optimizer.state.values() if dist.get_rank() == 1 else ():
            state["exp_avg_sq"].zero_()

    on(trainer, "on_train_begin", forget)


if __name__ == "__main__":
    train_with_fault(recipe, "build_trainer")
