"""What has been submitted. An entry is saved before `sbatch` is called, so that nothing is submitted twice."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from orchestrator.errors import UsageError
from orchestrator.launchers.slurm import job_files
from orchestrator.launchers.slurm.batches import Batch, script_of
from orchestrator.launchers.slurm.scheduler_calls import Queued, Slurm
from orchestrator.record import files


@dataclass
class Entry:
    batch: Batch
    round: int = 0  # how many times its runs were submitted before
    offered_at: float | None = None
    offers: int = 0
    job: str | None = None
    closed: list[int] = field(default_factory=list)  # the array's jobs that have been dealt with

    @property
    def open(self) -> list[int]:
        return [index for index in range(len(self.batch.jobs)) if index not in self.closed]


@dataclass
class Ledger:
    entries: list[Entry]
    format_version: int = 1
    calls: dict[str, int] = field(default_factory=dict)

    @classmethod
    def load(cls, output: Path) -> "Ledger":
        path = output / job_files.LEDGER
        try:
            return TypeAdapter(cls).validate_json(path.read_bytes())
        except ValidationError:
            raise UsageError(
                f"{path} is damaged, so the jobs cannot be followed. Once `cancel {output}` has stopped them, "
                "the launch's own command runs what is missing."
            ) from None

    def save(self, output: Path) -> None:
        files.write_bytes(output / job_files.LEDGER, TypeAdapter(Ledger).dump_json(self, indent=1))

    def find(self, output: Path, queue: list[Queued]) -> dict[tuple[str, int], Queued]:
        """This launch's jobs, by batch and index. One whose id was never saved is known by its script."""
        by_job = {entry.job: entry for entry in self.entries}
        by_script = {
            str(script_of(output, entry.batch)): entry for entry in self.entries if entry.offered_at and not entry.job
        }
        found = {}
        for queued in queue:
            if entry := by_job.get(queued.job) or (None if queued.ended else by_script.get(queued.script)):
                entry.job = queued.job
                found[entry.batch.name, queued.index] = queued
        return found


def slurm_of(output: Path, variables: dict[str, str] | None = None) -> Slurm:
    """The cluster that has this launch's jobs."""
    named = output / job_files.CLUSTER
    return Slurm(named.read_text(encoding="utf-8") if named.exists() else None, variables)


def under_way(output: Path) -> bool:
    """Whether jobs were submitted from this folder for a launch that has not been cancelled."""
    return (output / job_files.LEDGER).exists() and not (output / job_files.CANCELLED).exists()


def live_jobs(output: Path, slurm: Slurm) -> list[Queued]:
    """Every job of this launch that is queued or running, its controller included."""
    home = f"{output / job_files.HOME}/"
    return [queued for queued in slurm.queue() if queued.script.startswith(home) and not queued.ended]


def cancel_launch(output: Path, slurm: Slurm) -> int:
    """The mark comes first: it stops a driver from submitting more, and a head from starting another run."""
    files.write_bytes(output / job_files.CANCELLED, b"")
    jobs = live_jobs(output, slurm)
    slurm.cancel(sorted({queued.job for queued in jobs}))
    return len(jobs)
