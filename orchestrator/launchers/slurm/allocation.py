"""Makes a launch's runs as steps of the allocation that its shell is in."""

import contextlib
import os
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.launchers import Job, Listener, not_started
from orchestrator.launchers.slurm import job_files
from orchestrator.launchers.slurm.freeze import secrets
from orchestrator.launchers.slurm.head import Head, JobEnding
from orchestrator.plan.spec import Plan
from orchestrator.record.run import Fault
from orchestrator.wording import plural


def check_allocation(plan: Plan) -> None:
    nodes, needed = int(os.environ.get("SLURM_JOB_NUM_NODES", 0)), max(run.spec.nodes for run in plan.runs)
    if nodes < needed:
        found = f"this one has {nodes}" if nodes else "this shell is in none"
        raise UsageError(f"launcher.in_allocation needs an allocation of {plural(needed, 'node')}, and {found}.")


def run_in_allocation(plan: Plan, jobs: list[Job], output: Path, listener: Listener) -> None:
    os.environ.update(secrets(plan))
    head = Head(output, plan.launcher)
    faults: dict[str, Fault | None] = {}
    for job in jobs:
        if job.run.after and (cause := faults.get(job.run.after.folder)):
            ending = job_files.Ending(not_started(job, cause))
        else:
            listener.started(job, "srun")
            with contextlib.suppress(JobEnding):
                head.run([job.run.folder])
            cancelled = job_files.Ending(Fault("cancelled", "SLURM cancelled its step", job_files.ATTEMPTS))
            ending = job_files.read_ending(job.folder) or cancelled
        faults[job.run.folder] = listener.ended(job, ending.fault, ending.seconds)
