"""Every call to SLURM's own programs. Each has a time limit, and each is counted."""

import contextlib
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import clean_env

from orchestrator.errors import UsageError
from orchestrator.plan.command import inherited_environment

_DEFAULT_ARRAY_LIMIT = 1000
_FINAL = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
)


class SlurmError(Exception):
    """With the program's own message."""


@dataclass(frozen=True)
class Queued:
    job: str  # the array's, for one of its jobs
    index: int
    state: str
    reason: str
    script: str

    @property
    def ended(self) -> bool:
        return self.state in _FINAL


def require_slurm() -> None:
    for program in ("sbatch", "squeue", "scancel", "srun"):
        if not shutil.which(program):
            raise UsageError(f"launcher=slurm needs {program}, which is not on PATH. `plan` works without it.")


def _environment() -> dict[str, str]:
    """A job submitted from inside another must not inherit that one's identity, array index or GPUs."""
    inside = "SLURM_JOB_ID" in os.environ
    kept = {
        name: value
        for name, value in os.environ.items()
        if re.fullmatch(r"SLURM_(CONF\w*|CLUSTERS|JWT)|SBATCH_\w+", name)
    }
    with clean_env(["CUDA_VISIBLE_DEVICES"] if inside else []):
        return {name: value for name, value in inherited_environment().items() if not name.startswith("SQUEUE_")} | kept


class Slurm:
    def __init__(self, variables: dict[str, str] | None = None) -> None:
        self.calls: Counter[str] = Counter()
        self._environment = _environment() | (variables or {})

    def _call(self, *command: str) -> str:
        self.calls[command[0]] += 1
        try:
            # In a session of its own, so that Ctrl-C cannot cut a submission in two.
            done = subprocess.run(
                command, env=self._environment, capture_output=True, text=True, timeout=120, start_new_session=True
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SlurmError(f"{command[0]}: {error}") from None
        if done.returncode:
            raise SlurmError(" ".join(done.stderr.split()) or f"{command[0]} exited with code {done.returncode}")
        return done.stdout

    def array_limit(self) -> int:
        with contextlib.suppress(SlurmError):
            config = self._call("scontrol", "show", "config")
            limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
            return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT))
        return _DEFAULT_ARRAY_LIMIT

    def submit(self, script: Path) -> str:
        answer = self._call("sbatch", "--parsable", str(script))
        if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
            raise SlurmError(f"sbatch answered {answer.strip()!r}")
        return found[1]

    def queue(self) -> list[Queued]:
        """All of this user's jobs in one call, with those that ended in the last minutes. It needs no accounting."""
        listing = self._call(
            "squeue", "--noheader", "--array", "--states=all", f"--user={os.getuid()}", "--format=%F|%K|%T|%r|%o"
        )
        rows = (line.split("|", 4) for line in listing.splitlines() if line.count("|") >= 4)
        return [Queued(job, int(index) if index.isdigit() else 0, *rest) for job, index, *rest in rows]

    def accounted(self, jobs: list[str]) -> dict[tuple[str, int], str]:
        """The states of jobs that the queue has forgotten, where the site keeps accounts."""
        with contextlib.suppress(SlurmError):
            listing = self._call(
                "sacct",
                "--noheader",
                "--parsable2",
                "--allocations",
                "--format=JobID,State",
                f"--jobs={','.join(jobs)}",
            )
            return {
                (job, int(index or 0)): state
                for job, index, state in re.findall(r"^(\d+)(?:_(\d+))?\|(\w+)", listing, re.MULTILINE)
            }
        return {}

    def cancel(self, jobs: list[str]) -> None:
        if jobs:
            self._call("scancel", "--quiet", *jobs)

    def requeue(self, job: str) -> None:
        self._call("scontrol", "requeue", job)
