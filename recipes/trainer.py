"""Causal language modelling on the transformers Trainer.

DDP, FSDP2 and context parallelism come from the accelerate config that this script is launched with.
Tensor and expert parallelism come from transformers' own sharded loading.
"""

from typing import Any

import features
import torch
from job import Job, begin
from lm_data import build_rows
from lm_model import empty_model, fill_shards, load_model
from seal import refuse_to_save_over, seal, verify
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig


def sharded_by_transformers(settings: dict[str, Any]) -> DistributedConfig | None:
    layout = settings["side"]["parallelism"]
    if layout["tp"] == layout["ep"] == 1:
        return None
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
        "train_sampling_strategy": "random" if settings["side"]["data"]["rows"] else "sequential",
        "data_seed": train["seed"],
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # or the log would hide a NaN
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if train["optimizer"] == "sgd":
        chosen["optim"] = "sgd"
    if train["sync_each_micro_batch"]:
        chosen["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    return TrainingArguments(**chosen | train["args"])


class Schedule(TrainerCallback):
    """What happens at set points of training."""

    def __init__(self, job: Job, model: Any, *, fill: bool) -> None:
        self.job, self.layer_classes, self.fill = job, features.layer_classes(model), fill

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        settings, layout = self.job.settings, self.job.settings["side"]["parallelism"]
        if self.fill:
            shares = DistributedConfig(
                dp_replicate_size=layout["dp_replicate"], fsdp_size=layout["dp_shard"] * layout["cp"]
            )
            with torch.random.fork_rng(devices=[]):
                fill_shards(model, load_model(settings, shares).state_dict())
        features.set_timeouts(settings)

    def on_step_begin(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        features.compile_layers(model, self.layer_classes, self.job.settings, state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.job.saves and state.global_step == self.job.settings["last_step"]:
            control.should_save = control.should_training_stop = True


def build_trainer(job: Job) -> Trainer:
    settings, side = job.settings, job.settings["side"]
    arguments = training_arguments(job)
    sharded_later = settings["accelerate_fsdp"] and side["fsdp"]["version"] == 2 and settings["world_size"] > 1
    empty = bool(sharded_later and settings["model"]["folder"])
    model = empty_model(settings) if empty else load_model(settings, sharded_by_transformers(settings))
    if side["parallelism"]["fp8"]:
        features.convert_to_fp8(model, settings)
    schedule = Schedule(job, model, fill=empty and not job.resume_from)
    trainer = Trainer(model=model, args=arguments, train_dataset=build_rows(settings, job.folder), callbacks=[schedule])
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
    trainer.train(resume_from_checkpoint=resume)
    if job.saves:
        seal(job.save_to, job.settings)
    steps = [row for row in trainer.state.log_history if "loss" in row and row["step"] >= first]
    job.finish([{"loss": row["loss"], "grad_norm": row["grad_norm"]} for row in steps])


if __name__ == "__main__":
    main()
