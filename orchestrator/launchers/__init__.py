"""Launchers start, watch and stop runs. They know nothing of checks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orchestrator.plan.spec import PlannedRun
from orchestrator.record.run import Fault


@dataclass(frozen=True, eq=False)
class Job:
    run: PlannedRun
    folder: Path  # absolute, with the run's files already written
    variables: dict[str, str]  # to add to the ranks' environment


class Listener(Protocol):
    def queued(self, job: Job, where: str) -> None: ...

    def started(self, job: Job, how: str) -> None: ...

    def idle(self) -> None:
        """Called once, when the first runs have been started and there is nothing to do but wait."""

    def reached(self, job: Job, step: int) -> None: ...

    def retrying(self, job: Job, fault: Fault) -> None: ...

    def ended(self, job: Job, fault: Fault | None, seconds: float) -> Fault | None:
        """Returns the run's fault, which may be one that only its record shows."""


def not_started(job: Job, cause: Fault) -> Fault:
    """For a run whose predecessor failed."""
    assert job.run.after
    return Fault(
        "not_started",
        f"it {'resumes' if job.run.spec.previous else 'starts from'} {job.run.after.name}, where {cause.message}",
        f"{os.path.relpath(job.run.after.folder, job.run.folder)}/{cause.log or ''}",
        cause.traceback,
    )
