"""What a recipe is given, and how it begins and ends."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]
    folder: Path  # that holds the settings and the data
    output_dir: Path
    loss_file: Path

    @property
    def saves(self) -> bool:
        return bool(self.settings["last_step"] < self.settings["side"]["train"]["steps"])

    @property
    def save_to(self) -> Path:
        return self.output_dir / "checkpoint"

    @property
    def resume_from(self) -> Path | None:
        previous = self.settings["previous_folder"]
        return (self.folder / previous / "output" / "checkpoint").resolve() if previous else None

    def finish(self, steps: list[dict[str, float]]) -> None:
        if rank() == 0:
            self.loss_file.write_text(json.dumps(steps))
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def begin() -> Job:
    parser = argparse.ArgumentParser()
    for name in ("--settings", "--loss-file", "--output-dir"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()
    settings = json.loads(options.settings.read_text(encoding="utf-8"))
    if settings["device"] == "cuda":
        torch.use_deterministic_algorithms(True, warn_only=True)
    return Job(settings, options.settings.parent, options.output_dir, options.loss_file)
