"""Reads what the probe recorded."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from orchestrator.record import files
from orchestrator.record.run import BadRecord
from orchestrator.record.tensor_file import read_tensors


@dataclass(frozen=True)
class Step:
    """One file of the probe: tensors named `QUANTITY.FIELD`, and the notes that say what their rows are."""

    tensors: dict[str, torch.Tensor]
    notes: dict[str, Any]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[name]


def read_file(path: Path) -> Step:
    try:
        return Step(*read_tensors(path))
    except (OSError, ValueError, KeyError, RuntimeError, struct.error) as error:
        raise BadRecord(f"{path} is missing or damaged ({error})") from None


def read_step(folder: Path, step: int) -> Step:
    return read_file(folder / files.probe_step(step))


def fold(sketches: torch.Tensor, width: int) -> torch.Tensor:
    """Adds buckets together. What comes out is a coarser sketch of the same tensors."""
    padded = torch.nn.functional.pad(sketches, (0, -sketches.shape[1] % width))
    return padded.unflatten(1, (padded.shape[1] // width, width)).sum(1)
