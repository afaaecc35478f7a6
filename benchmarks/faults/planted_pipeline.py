"""The loop recipe with one fault planted in its pipeline: `planted_pipeline.py [the recipe's arguments] FAULT`."""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from benchmarks.faults.planting import around, fault, import_recipe, train_with_fault

recipe = import_recipe("loop")


def scale_backward(loop: Any, factors: list[float]) -> None:
    """Gives each micro-batch's backward pass its factor, and leaves the losses that are logged."""
    turns = itertools.cycle(factors)

    def scaled(compute: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        loss, factor = compute(*args, **kwargs), next(turns)
        loss.register_hook(lambda gradient: gradient * factor)
        return loss

    around(loop.pipeline.schedule, "_compute_loss", scaled)


def change_inputs_of_last_stage(loop: Any, change: Callable[..., Any]) -> None:
    if (stage := loop.pipeline.stages[-1]).is_last:
        stage.model.register_forward_pre_hook(lambda _, args, kwargs: change(args, kwargs), with_kwargs=True)


@fault
def activations_sent_in_bf16(loop: Any) -> None:
    change_inputs_of_last_stage(loop, lambda args, kwargs: ((args[0].bfloat16().float(),), kwargs))


@fault
def attention_mask_stays_on_the_first_stage(loop: Any) -> None:
    change_inputs_of_last_stage(loop, lambda args, kwargs: (args, kwargs | {"attention_mask": None}))


@fault
def labels_of_the_micro_batch_before(loop: Any) -> None:
    seen: list[torch.Tensor] = []

    def delayed(args: Any, kwargs: dict[str, Any]) -> Any:
        seen.append(kwargs["labels"])
        return args, kwargs | {"labels": seen[-2:][0]}

    change_inputs_of_last_stage(loop, delayed)


@fault
def gradients_not_divided_by_the_micro_batches(loop: Any) -> None:
    scale_backward(loop, [loop.train["grad_accum"]])


@fault
def gradients_divided_by_the_micro_batches_twice(loop: Any) -> None:
    loop.pipeline.schedule.scale_grads = True


@fault
def last_micro_batch_dropped(loop: Any) -> None:
    scale_backward(loop, [1.0] * (loop.train["grad_accum"] - 1) + [0.0])


@fault
def tied_weight_not_summed_across_stages(loop: Any) -> None:
    loop.pipeline.sum_tied_gradients = lambda: None


@fault
def clipping_by_one_stage_norm(loop: Any) -> None:
    loop.pipeline.total_norm = lambda own: own


@fault
def tied_weight_counted_twice_in_the_norm(loop: Any) -> None:
    loop.pipeline.is_copy = lambda parameter: False


@fault
def tied_copy_not_updated(loop: Any) -> None:
    if (stage := loop.pipeline.stages[-1]).is_last:
        group = loop.optimizers[-1].param_groups[0]
        group["params"] = [parameter for parameter in group["params"] if parameter is not stage.tied_weight]


@fault
def only_the_first_scheduler_of_a_rank_steps(loop: Any) -> None:
    del loop.schedulers[1:]


@fault
def second_stage_of_a_rank_loses_its_moments_on_resuming(loop: Any) -> None:
    def load(original: Callable[..., None], *args: Any) -> None:
        original(*args)
        for state in loop.optimizers[-1].state.values():
            state["exp_avg"].zero_()

    around(recipe.loop_checkpoint, "load", load)


if __name__ == "__main__":
    train_with_fault(recipe, "Loop")
