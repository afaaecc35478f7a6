"""Causal language modelling on the transformers Trainer.

DDP, FSDP2, ZeRO and context parallelism come from the accelerate config that this script is launched with.
Tensor and expert parallelism come from transformers' own sharded loading.
"""

from typing import Any

import features
import torch
from job import Job, begin
from lm_data import build_rows
from lm_model import empty_model, fill_shards, load_model, mapped_weights
from lm_releases import has_distributed_option, log_losses_unrounded
from seal import refuse_to_save_over, seal, verify
from transformers import Trainer, TrainerCallback, TrainingArguments

# torch starts from 2**16, at which a pretrained model's first steps overflow and are skipped.
INITIAL_LOSS_SCALE = 2.0**10


def sharded_by_transformers(settings: dict[str, Any]) -> Any:
    """The `DistributedConfig` for tp and ep, or None without them."""
    layout = settings["side"]["parallelism"]
    if layout["tp"] == layout["ep"] == 1:
        return None
    from transformers.distributed import DistributedConfig

    if not has_distributed_option("dp_replicate_size"):  # such a release shards along one axis only
        return DistributedConfig(tp_size=settings["world_size"], enable_expert_parallel=layout["ep"] > 1)
    # With no dp_shard or tp ranks to spread the experts over, the ep ranks share a batch and all other weights.
    own_ranks = layout["dp_shard"] * layout["tp"] == 1
    return DistributedConfig(
        dp_replicate_size=layout["dp_replicate"],
        fsdp_size=layout["dp_shard"],
        tp_size=layout["ep"] if own_ranks else layout["tp"],
        tp_plan={} if own_ranks else None,
        ep_size=layout["ep"],
    )


def training_arguments(job: Job) -> TrainingArguments:
    settings, train = job.settings, job.settings["side"]["train"]
    renamed = hasattr(TrainingArguments, "activation_checkpointing")
    # Under accelerate's FSDP, the config file turns on FSDP's own checkpointing instead.
    checkpointing = train["activation_checkpointing"] and not settings["accelerate_fsdp"]
    chosen = {
        "output_dir": str(job.save_to if job.saves else job.output_dir),
        "max_steps": train["steps"],
        "per_device_train_batch_size": settings["micro_batch"],
        "gradient_accumulation_steps": train["grad_accum"],
        "learning_rate": train["lr"],
        "warmup_steps": train["warmup"],
        "max_grad_norm": train["clip_norm"] or 0.0,
        "seed": train["seed"],
        "bf16": train["precision"] == "bf16",
        "fp16": train["precision"] == "fp16",
        "use_cpu": settings["device"] == "cpu",
        "activation_checkpointing" if renamed else "gradient_checkpointing": checkpointing,
        "average_tokens_across_devices": True,  # which older releases leave off
        "data_seed": train["seed"],
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # or the log would hide a NaN
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if hasattr(TrainingArguments, "train_sampling_strategy"):
        chosen["train_sampling_strategy"] = "random" if settings["side"]["data"]["rows"] else "sequential"
    if train["optimizer"] == "sgd":
        chosen["optim"] = "sgd"
    if train["sync_each_micro_batch"]:
        chosen["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    return TrainingArguments(**chosen | train["args"])


def _checkpoint_weights(settings: dict[str, Any], model: Any) -> dict[str, Any]:
    """The weights for a model that accelerate has sharded, of which this rank reads only its own share."""
    layout = settings["side"]["parallelism"]
    sizes = {"fsdp_size": layout["dp_shard"] * layout["cp"]}
    if layout["dp_replicate"] > 1:
        sizes["dp_replicate_size"] = layout["dp_replicate"]
    if not all(map(has_distributed_option, sizes)):
        return mapped_weights(settings, model)
    from transformers.distributed import DistributedConfig

    return load_model(settings, DistributedConfig(**sizes)).state_dict()


class Schedule(TrainerCallback):
    """What happens at set points of training."""

    def __init__(self, job: Job, model: Any, *, fill: bool) -> None:
        self.job, self.layer_classes, self.fill = job, features.layer_classes(model), fill

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        settings = self.job.settings
        if self.fill:
            with torch.random.fork_rng(devices=[]):
                fill_shards(model, _checkpoint_weights(settings, model))
        features.set_timeouts(settings)

    def on_step_begin(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        features.compile_layers(model, self.layer_classes, self.job.settings, state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.job.saves and state.global_step == self.job.settings["last_step"]:
            control.should_save = control.should_training_stop = True


class SkippedSteps(TrainerCallback):
    """Notes the steps whose gradients overflowed in fp16. The Trainer counts and logs them like any other."""

    def __init__(self, trainer: Trainer) -> None:
        self.steps: set[int] = set()
        self._trainer, self._scaler, self._scale = trainer, trainer.accelerator.scaler, 1.0

    def _current_scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._scale = self._current_scale()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Only the scale tells: accelerate does not notice that a fused optimizer has skipped a step."""
        engine = self._trainer.deepspeed
        if self._current_scale() < self._scale or (engine is not None and not engine.was_step_applied()):
            self.steps.add(state.global_step)


def build_trainer(job: Job) -> Trainer:
    settings, side = job.settings, job.settings["side"]
    log_losses_unrounded()
    # Once the arguments exist, ZeRO 3 partitions a model as it is made, which draws other random weights.
    model = load_model(settings) if side["parallelism"]["zero"] and not settings["model"]["folder"] else None
    arguments = training_arguments(job)
    sharded_later = settings["accelerate_fsdp"] and side["fsdp"]["version"] == 2 and settings["world_size"] > 1
    empty = bool(sharded_later and settings["model"]["folder"])
    if model is None:
        model = empty_model(settings) if empty else load_model(settings, sharded_by_transformers(settings))
    if side["parallelism"]["fp8"]:
        features.convert_to_fp8(model, settings)
    schedule = Schedule(job, model, fill=empty and not job.resume_from)
    trainer = Trainer(model=model, args=arguments, train_dataset=build_rows(settings, job.folder), callbacks=[schedule])
    if not (side["data"]["rows"] or hasattr(arguments, "train_sampling_strategy")):  # an older Trainer always shuffles
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    if (scaler := trainer.accelerator.scaler) and scaler.is_enabled():
        scaler.load_state_dict(scaler.state_dict() | {"scale": INITIAL_LOSS_SCALE})
    # accelerate's config has no keys for it.
    if trainer.is_fsdp_enabled and any(side["fsdp"]["mixed_precision"].values()):
        trainer.accelerator.state.fsdp_plugin.mixed_precision_policy = features.precision_policy(settings)
    return trainer


def main() -> None:
    job = begin()
    trainer, resume, first = build_trainer(job), None, job.settings["first_step"]
    if job.saves:
        refuse_to_save_over(job.save_to)
    if job.resume_from:
        verify(job.resume_from, job.settings)
        resume = str(job.resume_from / f"checkpoint-{first - 1}")
    skipped = SkippedSteps(trainer)
    trainer.add_callback(skipped)
    trainer.train(resume_from_checkpoint=resume)
    if job.saves:
        seal(job.save_to, job.settings)
    logged = [row for row in trainer.state.log_history if "loss" in row and row["step"] >= first]
    steps = [row for row in logged if row["step"] not in skipped.steps]
    # An older Trainer logs no norm unless it clips.
    job.finish([{key: row[key] for key in ("loss", "grad_norm") if key in row} for row in steps])


if __name__ == "__main__":
    main()
