"""Every call to SLURM's own programs. Each has a time limit, and each is counted."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import clean_env

from orchestrator.errors import UsageError
from orchestrator.plan.command import inherited_environment

FINAL_STATES = (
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
# A profile's settings that would hide jobs, ask questions, block, or turn one job into many.
_UNWANTED = re.compile(r"(SQUEUE|SCANCEL|SACCT)_\w+|SBATCH_(WAIT|ARRAY_INX|CLUSTERS)")
_GPU_REQUESTS = re.compile(r"SBATCH_(GRES|GPUS(_PER_\w+)?)")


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
        return self.state in FINAL_STATES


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
        variables = inherited_environment() | kept
    return {name: value for name, value in variables.items() if not _UNWANTED.fullmatch(name)}


def _directives(script: Path) -> list[str]:
    """The options in a batch script's header."""
    lines = script.read_text(encoding="utf-8").split("\n")
    header = itertools.takewhile(lambda line: line.startswith("#") or not line.strip(), lines)
    return [word for line in header if line.startswith("#SBATCH ") for word in shlex.split(line[8:], comments=True)]


def _expand(indices: str) -> list[int]:
    """The indices in sacct's name for jobs of an array, such as `3` or `[0-2,5%4]`. A plain job has the index 0."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", indices.partition("%")[0] or "0")
    return [index for first, last in spans for index in range(int(first), int(last or first) + 1)]


class Slurm:
    def __init__(self, cluster: str | None = None, variables: dict[str, str] | None = None) -> None:
        """`cluster` is one of several that share their accounts. `variables` are added to those that jobs get."""
        self.calls: Counter[str] = Counter()
        self._cluster = [f"--clusters={cluster}"] if cluster else []
        self._environment = _environment() | (variables or {})

    def _call(self, program: str, *arguments: str, environment: dict[str, str] | None = None) -> str:
        self.calls[program] += 1
        try:
            done = subprocess.run(
                [program, *self._cluster, *arguments],
                env=environment or self._environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=120,
                start_new_session=True,  # so that Ctrl-C cannot cut a submission in two
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SlurmError(f"{program}: {error}") from None
        if done.returncode:
            raise SlurmError(" ".join(done.stderr.split()) or f"{program} exited with code {done.returncode}")
        return done.stdout

    def show(self, *what: str) -> str:
        """What `scontrol show` says; nothing where it fails."""
        with contextlib.suppress(SlurmError):
            return self._call("scontrol", "--all", "--details", "show", *what)
        return ""

    def submit(self, script: Path) -> str:
        """The job's id. The script's options are repeated, since SBATCH_* variables give way only to a command line."""
        options, environment = _directives(script), self._environment
        if any(option.startswith(("--gpus", "--gres=")) for option in options):
            environment = {name: value for name, value in environment.items() if not _GPU_REQUESTS.fullmatch(name)}
        answer = self._call("sbatch", "--parsable", *options, str(script), environment=environment)
        if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
            raise SlurmError(f"sbatch answered {answer.strip()!r}")
        return found[1]

    def queue(self) -> list[Queued]:
        """All of this user's jobs, with those in hidden partitions and those that ended in the last minutes."""
        options = "--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}", "--format=%F|%K|%T|%r|%o"
        rows = (line.split("|", 4) for line in self._call("squeue", *options).splitlines() if line.count("|") >= 4)
        jobs = (Queued(job, int(index) if index.isdigit() else 0, *rest) for job, index, *rest in rows)
        return [queued for queued in jobs if queued.state != "REVOKED"]  # a federation's copy of a job run elsewhere

    def accounted(self, jobs: list[str]) -> dict[tuple[str, int], str]:
        """The states of jobs that the queue does not show, where the site keeps accounts."""
        options = "--noheader", "--parsable2", "--allocations", "--format=JobID,State", f"--jobs={','.join(jobs)}"
        with contextlib.suppress(SlurmError):
            rows = re.findall(r"^(\d+)(?:_(\d+|\[.*\]))?\|(\w+)", self._call("sacct", *options), re.MULTILINE)
            return {
                (job, index): state for job, indices, state in rows if state != "REVOKED" for index in _expand(indices)
            }
        return {}

    def cancel(self, jobs: list[str]) -> None:
        if jobs:
            self._call("scancel", "--quiet", *jobs)

    def requeue(self, job: str) -> None:
        self._call("scontrol", "requeue", job)
