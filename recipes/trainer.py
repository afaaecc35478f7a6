"""Causal language modelling on the transformers Trainer.

DDP, FSDP2 and context parallelism come from the accelerate config that this script is launched with.
Tensor and expert parallelism come from transformers' own sharded loading.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from lm_data import build_rows
from lm_model import empty_model, fill_shards, load_model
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


def training_arguments(settings: dict[str, Any], output_dir: str) -> TrainingArguments:
    train = settings["side"]["train"]
    renamed = hasattr(TrainingArguments, "activation_checkpointing")
    # Under accelerate's FSDP, the config file turns on FSDP's own checkpointing instead.
    checkpointing = train["activation_checkpointing"] and not settings["accelerate_fsdp"]
    chosen = {
        "output_dir": output_dir,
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
        "train_sampling_strategy": "sequential",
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
    return TrainingArguments(**chosen | train["args"])


class FillShards(TrainerCallback):
    def __init__(self, settings: dict[str, Any], replicas: int, shards: int) -> None:
        self.settings, self.replicas, self.shards = settings, replicas, shards

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        with torch.random.fork_rng(devices=[]):
            fill_shards(model, self.settings, replicas=self.replicas, shards=self.shards)


def build_trainer(settings: dict[str, Any], folder: Path, output_dir: str) -> Trainer:
    arguments = training_arguments(settings, output_dir)
    layout = settings["side"]["parallelism"]
    shards = layout["dp_shard"] * layout["cp"]
    if settings["accelerate_fsdp"] and shards > 1 and settings["model"]["folder"]:
        model, callbacks = empty_model(settings), [FillShards(settings, layout["dp_replicate"], shards)]
    else:
        model, callbacks = load_model(settings, sharded_by_transformers(settings)), []
    return Trainer(model=model, args=arguments, train_dataset=build_rows(settings, folder), callbacks=callbacks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", type=Path, required=True)
    parser.add_argument("--loss-file", type=Path, required=True)
    parser.add_argument("--output-dir", required=True)
    options = parser.parse_args()
    settings = json.loads(options.settings.read_text(encoding="utf-8"))

    if settings["device"] == "cuda":
        torch.use_deterministic_algorithms(True, warn_only=True)
    trainer = build_trainer(settings, options.settings.parent, options.output_dir)
    trainer.train()
    if trainer.is_world_process_zero():
        steps = [row for row in trainer.state.log_history if "loss" in row]
        options.loss_file.write_text(
            json.dumps([{"loss": row["loss"], "grad_norm": row["grad_norm"]} for row in steps])
        )
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
