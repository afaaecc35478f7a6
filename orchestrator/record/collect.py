"""Turns what the ranks of a finished run left behind into a `Run`."""

import statistics
from pathlib import Path
from typing import Any

from orchestrator.record import files
from orchestrator.record.merge import merge_ranks
from orchestrator.record.run import BadRecord, Run


def _logged(path: Path) -> tuple[list[float], list[float]]:
    """The script's loss file: a list of numbers, or of objects with `loss` and perhaps `grad_norm`."""
    try:
        rows = [row if isinstance(row, dict) else {"loss": row} for row in files.read_json(path)]
        return [float(row["loss"]) for row in rows], [float(row["grad_norm"]) for row in rows if "grad_norm" in row]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BadRecord(f"the script's loss file is not a list of losses ({error})") from None


def _reports(folder: Path, world_size: int) -> list[dict[str, Any]]:
    reports = []
    for rank in range(world_size):
        try:
            reports.append(files.read_json(folder / files.rank_report(rank)))
        except (OSError, ValueError):
            raise BadRecord(f"rank {rank} of {world_size} left no report of a finished run") from None
    if any("observed" not in report for report in reports):
        raise BadRecord("a rank failed, yet the run ended with exit code 0")
    return reports


def collect(folder: Path, *, key: str, seconds: float) -> Run:
    spec = files.read_json(folder / files.SPEC)
    reports = _reports(folder, spec["world_size"])
    observed = [report["observed"] for report in reports]
    steps = observed[0]["steps"]
    if any(rank["steps"] != steps for rank in observed):
        raise BadRecord(f"the ranks took different numbers of steps: {[rank['steps'] for rank in observed]}")
    if (folder / files.LOSS_FILE).exists():
        losses, grad_norms = _logged(folder / files.LOSS_FILE)
    else:
        by_step = zip(*(report["backward_losses"] for report in reports), strict=True)
        losses, grad_norms = [statistics.fmean(map(float, shares)) for shares in by_step], []
    probed_steps = steps if spec["probe"] else 0
    if probed_steps:
        merge_ranks(folder, spec["world_size"], probed_steps)
    return Run(
        folder=folder,
        key=key,
        losses=losses,
        grad_norms=grad_norms,
        observed=observed,
        probed_steps=probed_steps,
        seconds=seconds,
        cacheable=not any(report["code_changed"] for report in reports),
    )
