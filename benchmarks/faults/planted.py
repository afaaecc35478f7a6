"""The Trainer recipe with one fault planted in it: `planted.py [the recipe's arguments] FAULT`."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from transformers import Trainer

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from benchmarks.faults.planting import around, fault, import_recipe, train_with_fault
from benchmarks.faults.trainer_hooks import (
    before_clipping,
    before_step,
    change_inputs,
    compute_dtype,
    from_step,
    last_layer,
    on,
    reduce_with,
    replace_log_softmax,
    scale_backward,
    scale_one_gradient,
    set_in_optimizer,
)

recipe = import_recipe("trainer")


@fault
def each_rank_seeds_its_own_weights(trainer: Trainer) -> None:
    if dist.get_rank():
        torch.manual_seed(1234 + dist.get_rank())
        torch.nn.init.normal_(trainer.model.lm_head.weight, std=0.02)


@fault
def tied_weights_come_apart(trainer: Trainer) -> None:
    trainer.model.lm_head.weight = torch.nn.Parameter(trainer.model.lm_head.weight.detach().clone())


@fault
def two_shards_swapped(trainer: Trainer) -> None:
    weight = last_layer(trainer).mlp.up_proj.weight
    weight.data = weight.data.roll(len(weight) // 2, 0)


@fault
def same_data_on_every_rank(trainer: Trainer) -> None:
    def unsharded(build: Any) -> Any:
        loader = build()
        loader.batch_sampler.process_index = 0
        return loader

    around(trainer, "get_train_dataloader", unsharded)


@fault
def batch_skipped_late(trainer: Trainer) -> None:
    rows, batch = trainer.train_dataset, trainer.args.per_device_train_batch_size * dist.get_world_size()
    trainer.train_dataset = rows[: 6 * batch] + rows[7 * batch :] + rows[:batch]


def keep_own_buffers(when: Callable[[Any], bool]) -> None:
    class Stuck:
        def exchange_buffers(self, buffer: torch.Tensor) -> None:
            self.buffer = buffer

        def next_buffer(self) -> torch.Tensor:
            return self.buffer

    around(
        ring, "_create_rotater", lambda create, *args, method=None: Stuck() if when(method) else create(*args, method)
    )


@fault
def no_key_value_exchange(trainer: Trainer) -> None:
    keep_own_buffers(lambda method: True)


@fault
def key_value_gradients_not_returned(trainer: Trainer) -> None:
    keep_own_buffers(lambda method: method is not None)  # only the gradients' ring names its method


@fault
def ring_blocks_merged_evenly(trainer: Trainer) -> None:
    def merge_evenly(merge: Any, self: Any, out: torch.Tensor, lse: torch.Tensor, partial: bool) -> None:
        merge(self, out, lse if self._lse is None else self._lse[:, :, -lse.shape[2] :].reshape(lse.shape), partial)

    around(ring._SDPAMerger, "_merge_one", merge_evenly)


@fault
def positions_restart_in_each_shard(trainer: Trainer) -> None:
    def restart(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        positions = kwargs["position_ids"]
        return args, kwargs | {"position_ids": torch.arange(positions.shape[1]).to(positions).expand_as(positions)}

    trainer.model.model.rotary_emb.register_forward_pre_hook(restart, with_kwargs=True)


@fault
def rotary_buffer_rounded_to_bf16(trainer: Trainer) -> None:
    frequencies = trainer.model.model.rotary_emb.inv_freq
    frequencies.copy_(frequencies.bfloat16())


@fault
def attention_scaled_by_local_width(trainer: Trainer) -> None:
    for layer in trainer.model.model.layers:
        layer.self_attn.scaling *= dist.get_world_size() ** 0.5


@fault
def row_parallel_output_averaged(trainer: Trainer) -> None:
    last_layer(trainer).mlp.down_proj.register_forward_hook(lambda module, args, output: output / dist.get_world_size())


@fault
def norm_epsilon_lost(trainer: Trainer) -> None:
    trainer.model.model.norm.variance_epsilon = 0.0


@fault
def tokens_dropped_at_capacity(trainer: Trainer) -> None:
    def drop(module: Any, args: Any) -> Any:
        hidden, experts, weights = args
        capacity = experts.numel() // trainer.model.config.num_experts
        place = torch.nn.functional.one_hot(experts.flatten()).cumsum(0).gather(1, experts.reshape(-1, 1))
        return hidden, experts, weights * (place <= capacity).view_as(weights)

    last_layer(trainer).mlp.experts.register_forward_pre_hook(drop)


@fault
def mean_of_rank_means(trainer: Trainer) -> None:
    trainer._get_num_items_in_batch = lambda *args: None


@fault
def labels_shifted_after_split(trainer: Trainer) -> None:
    change_inputs(trainer, lambda inputs: {name: value for name, value in inputs.items() if name != "shift_labels"})


@fault
def padding_counted_in_the_mean(trainer: Trainer) -> None:
    def count_all(count: Any, batches: list[Any], device: Any) -> Any:
        return count([{"labels": torch.zeros_like(batch["labels"])} for batch in batches], device)

    around(trainer, "_get_num_items_in_batch", count_all)


@fault
def loss_scaled_by_cp(trainer: Trainer) -> None:
    scale_backward(trainer.get_cp_size())


@fault
def loss_divided_by_tp(trainer: Trainer) -> None:
    scale_backward(1 / trainer.get_tp_size())


@fault
def loss_divided_by_accumulation_twice(trainer: Trainer) -> None:
    scale_backward(1 / trainer.args.gradient_accumulation_steps)


@fault
def loss_slightly_scaled(trainer: Trainer) -> None:
    scale_backward(1.025)


@fault
def gradients_summed_not_averaged(trainer: Trainer) -> None:
    reduce_with(trainer, lambda gradients: gradients)


@fault
def gradients_reduced_in_bf16(trainer: Trainer) -> None:
    reduce_with(trainer, lambda gradients: gradients.bfloat16() / dist.get_world_size())


@fault
def replicated_gradient_not_reduced(trainer: Trainer) -> None:
    trainer.model._ddp_params_and_buffers_to_ignore = ["model.norm.weight"]


@fault
def head_norm_gradient_not_reduced(trainer: Trainer) -> None:
    last_layer(trainer).self_attn.q_norm._forward_pre_hooks.clear()


@fault
def first_micro_batch_lost(trainer: Trainer) -> None:
    cleared = set()

    def clear_once() -> None:
        if trainer.state.global_step not in cleared:
            cleared.add(trainer.state.global_step)
            trainer.model.zero_grad()

    on(trainer, "on_substep_end", clear_once)


@fault
def layer_frozen_by_mistake(trainer: Trainer) -> None:
    trainer.model.model.layers[0].post_attention_layernorm.requires_grad_(False)


@fault
def last_row_of_each_shard_not_reduced(trainer: Trainer) -> None:
    before_clipping(trainer, lambda: trainer.model.lm_head.weight.grad.to_local()[-1].mul_(0.5))


@fault
def gradients_not_zeroed(trainer: Trainer) -> None:
    trainer.model.zero_grad = lambda: None


@fault
def one_gradient_drifts_late(trainer: Trainer) -> None:
    scale_one_gradient(trainer, 1.01, first_step=6)


@fault
def clipping_on_the_local_shard(trainer: Trainer) -> None:
    def clip(model: Any) -> torch.Tensor:
        norm = torch.nn.utils.get_total_norm([parameter.grad.to_local() for parameter in model.parameters()])
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), trainer.args.max_grad_norm, norm)
        return norm

    trainer._clip_grad_norm = clip


@fault
def optimizer_holds_stale_parameters(trainer: Trainer) -> None:
    trainer.create_optimizer()
    for module in trainer.model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(parameter.detach().clone()))


@fault
def weight_decay_on_norms(trainer: Trainer) -> None:
    on(trainer, "on_train_begin", lambda: trainer.optimizer.param_groups[1].update(weight_decay=0.1))


@fault
def scheduler_steps_once_per_rank(trainer: Trainer) -> None:
    on(trainer, "on_step_end", lambda: [trainer.lr_scheduler.step() for _ in range(dist.get_world_size() - 1)])


@fault
def moments_lost_late(trainer: Trainer) -> None:
    on(trainer, "on_step_end", lambda: trainer.state.global_step == 4 and trainer.optimizer.state.clear())


@fault
def weight_decay_lost(trainer: Trainer) -> None:
    set_in_optimizer(trainer, weight_decay=0.0)


@fault
def faint_decay_on_norms(trainer: Trainer) -> None:
    set_in_optimizer(trainer, weight_decay=trainer.args.weight_decay)


@fault
def weight_decay_added_to_the_gradient(trainer: Trainer) -> None:
    set_in_optimizer(trainer, decoupled_weight_decay=False)


@fault
def wrong_epsilon(trainer: Trainer) -> None:
    set_in_optimizer(trainer, eps=1e-6)


@fault
def wrong_beta1(trainer: Trainer) -> None:
    set_in_optimizer(trainer, betas=(0.95, 0.999))


@fault
def wrong_beta2(trainer: Trainer) -> None:
    set_in_optimizer(trainer, betas=(0.9, 0.99))


@fault
def bias_correction_one_step_ahead(trainer: Trainer) -> None:
    before_step(trainer, 5, lambda: [state["step"].add_(1) for state in trainer.optimizer.state.values()])


@fault
def master_weights_lost(trainer: Trainer) -> None:
    def keep_only_the_computed_copy(*args: Any) -> None:
        for weight in trainer.model.parameters():
            weight.data.copy_(weight.data.to(compute_dtype(trainer)))

    trainer.create_optimizer().register_step_post_hook(keep_only_the_computed_copy)


@fault
def loss_in_low_precision(trainer: Trainer) -> None:
    replace_log_softmax(trainer, lambda logits: logits - logits.logsumexp(1, keepdim=True))


@fault
def softmax_summed_in_low_precision(trainer: Trainer) -> None:
    def with_running_sum(logits: torch.Tensor) -> torch.Tensor:
        total = functools.reduce(torch.add, logits.exp().unbind(1))
        return logits.float() - total.float().log()[:, None]

    replace_log_softmax(trainer, with_running_sum)


@fault
def rotary_positions_in_low_precision(trainer: Trainer) -> None:
    def cast(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"position_ids": kwargs["position_ids"].to(compute_dtype(trainer))}

    trainer.model.model.rotary_emb.register_forward_pre_hook(cast, with_kwargs=True)


@fault
def rotary_frequencies_in_low_precision(trainer: Trainer) -> None:
    trainer.model.model.rotary_emb.to(compute_dtype(trainer))


@fault
def one_gradient_negated(trainer: Trainer) -> None:
    scale_one_gradient(trainer, -1.0, first_step=2)


@fault
def one_gradient_lost(trainer: Trainer) -> None:
    scale_one_gradient(trainer, 0.0, first_step=2)


@fault
def one_gradient_left_scaled(trainer: Trainer) -> None:
    scale_one_gradient(trainer, 2.0, first_step=1)


@fault
def one_tensor_not_updated(trainer: Trainer) -> None:
    weight, optimizer = last_layer(trainer).mlp.gate_proj.weight, trainer.create_optimizer()
    initial = weight.detach().clone()
    optimizer.register_step_post_hook(lambda *_: weight.data.copy_(initial))


@fault
def fp8_scale_saturates(trainer: Trainer) -> None:
    from torchao.float8 import float8_utils

    around(float8_utils, "amax_to_scale", lambda scale, *args, **kwargs: 4 * scale(*args, **kwargs))


@fault
def row_dropped_from_step_120(trainer: Trainer) -> None:
    """Inside the model, where the batch's hash does not show it."""

    def drop(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        labels = kwargs["labels"].clone()
        if from_step(trainer, 120) and trainer.accelerator.sync_gradients:
            labels[-1] = -100
        return args, kwargs | {"labels": labels}

    trainer.model.register_forward_pre_hook(drop, with_kwargs=True)


@fault
def one_moment_reset_at_step_120(trainer: Trainer) -> None:
    weight = last_layer(trainer).mlp.gate_proj.weight
    before_step(trainer, 120, lambda: trainer.optimizer.state[weight]["exp_avg"].zero_())


@fault
def one_gradient_5_percent_off_from_step_120(trainer: Trainer) -> None:
    scale_one_gradient(trainer, 1.05, first_step=120)


@fault
def one_gradient_1_percent_off_from_step_900(trainer: Trainer) -> None:
    scale_one_gradient(trainer, 1.01, first_step=900)


if __name__ == "__main__":
    train_with_fault(recipe, "build_trainer")
