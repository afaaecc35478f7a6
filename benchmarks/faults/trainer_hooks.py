"""The places in a Trainer where a fault can be planted."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import Trainer, TrainerCallback

from benchmarks.faults.planting import around


def on(trainer: Trainer, event: str, action: Callable[[], Any]) -> None:
    def handle(*args: Any, **kwargs: Any) -> None:
        with torch.no_grad():
            action()

    trainer.add_callback(type(event, (TrainerCallback,), {event: handle}))


def before_clipping(trainer: Trainer, action: Callable[[], Any]) -> None:
    around(trainer, "_clip_grad_norm", lambda clip, model: (action(), clip(model))[1])


def scale_backward(factor: float) -> None:
    around(Accelerator, "backward", lambda backward, self, loss: backward(self, loss * factor))


def change_inputs(trainer: Trainer, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    around(trainer, "compute_loss", lambda compute, model, inputs, **kwargs: compute(model, change(inputs), **kwargs))


def reduce_with(trainer: Trainer, before: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        work = dist.all_reduce(before(bucket.buffer()), async_op=True)
        return work.get_future().then(lambda done: bucket.buffer().copy_(done.value()[0]))

    on(trainer, "on_train_begin", lambda: trainer.model_wrapped.register_comm_hook(None, hook))


def last_layer(trainer: Trainer) -> Any:
    return trainer.model.model.layers[-1]


def from_step(trainer: Trainer, first: int) -> bool:
    return bool(trainer.state.global_step + 1 >= first)


def scale_one_gradient(trainer: Trainer, factor: float, first_step: int) -> None:
    def scale() -> None:
        if from_step(trainer, first_step):
            last_layer(trainer).mlp.gate_proj.weight.grad.mul_(factor)

    before_clipping(trainer, scale)


def before_step(trainer: Trainer, number: int, action: Callable[[], Any]) -> None:
    on(trainer, "on_step_begin", lambda: trainer.state.global_step + 1 == number and action())


def set_in_optimizer(trainer: Trainer, **settings: Any) -> None:
    on(trainer, "on_train_begin", lambda: [group.update(settings) for group in trainer.optimizer.param_groups])


def compute_dtype(trainer: Trainer) -> torch.dtype:
    """A fault that casts to this type is none in fp32."""
    return torch.bfloat16 if trainer.args.bf16 else torch.float32


def replace_log_softmax(trainer: Trainer, log_softmax: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """The loss of each token is computed in the compute type. Their sum stays in fp32."""

    def loss(logits: torch.Tensor, labels: torch.Tensor, num_items_in_batch: Any, **kwargs: Any) -> torch.Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            scores = log_softmax(logits[:, :-1].flatten(0, 1).to(compute_dtype(trainer))).float()
        return torch.nn.functional.nll_loss(scores, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch

    trainer.model.loss_function = loss
