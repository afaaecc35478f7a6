"""Writes the probe's files as a rank would, from sketches that no training made."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from orchestrator.record import files
from orchestrator.record.tensor_file import write_tensors
from orchestrator.record.trace import Step

SHAPE = [32, 32]


@dataclass(frozen=True)
class Rank:
    folder: Path
    number: int
    names: list[str]
    shard: int = 0  # ranks with the same number here are replicas
    shards: int = 1

    def table(self, quantity: str, sketch: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            f"{quantity}.sketch": sketch.clone(),
            f"{quantity}.squares": sketch.square().sum(1),
            f"{quantity}.bits": sketch.view(torch.int64).sum(1),
            f"{quantity}.region": torch.full((len(sketch),), self.shard + 1),
            f"{quantity}.share": torch.full((len(sketch),), 1 / self.shards, dtype=torch.float64),
        }

    def start(self, weights: torch.Tensor) -> Step:
        described = {name: {"shape": SHAPE, "dtype": "fp32", "trainable": True} for name in self.names}
        return Step(self.table("weights", weights), {"parameters": described, "aliases": {}})

    def step(self, gradient: torch.Tensor, weights: torch.Tensor, rows: list[int], output: torch.Tensor) -> Step:
        """`rows` holds a hash for each row of this rank's batch, and `output` one sketch."""
        tensors = self.table("gradient", gradient) | self.table("clipping", gradient) | self.table("weights", weights)
        tensors["lr"] = torch.full((len(gradient),), 0.01, dtype=torch.float64)
        tensors["batch"] = torch.tensor(rows)[:, None]
        notes: dict[str, Any] = {"inputs": ["input_ids"], "sequence_ranks": []}
        for quantity, names in (("output", ["output"]), ("module", ["head"]), ("routing", [])):
            tensors[f"{quantity}.sketch"] = output.repeat(len(names), 1)
            tensors[f"{quantity}.choices"] = torch.zeros(len(names), dtype=torch.int64)
            notes[quantity] = {name: [8, 1] for name in names}
        return Step(tensors, notes)

    def write(self, number: int, step: Step) -> None:
        write_tensors(self.folder / files.rank_step(self.number, number), step.tensors, step.notes)
