"""A launch's part on a SLURM cluster."""

import contextlib
import os
import shutil
from pathlib import Path

from orchestrator.errors import Stopped, UsageError
from orchestrator.launchers import Job, Listener, not_started
from orchestrator.launchers.slurm import batches, job_files
from orchestrator.launchers.slurm.driver import Driver
from orchestrator.launchers.slurm.freeze import freeze, secrets
from orchestrator.launchers.slurm.head import Head, JobEnding
from orchestrator.launchers.slurm.ledger import Entry, Ledger, cancel_launch, live_jobs
from orchestrator.launchers.slurm.scheduler_calls import Slurm, SlurmError, require_slurm
from orchestrator.plan.spec import Plan, PlannedRun
from orchestrator.record.run import Fault
from orchestrator.wording import plural


def check_cluster(plan: Plan) -> None:
    require_slurm()
    if plan.launcher.in_allocation:
        nodes, needed = int(os.environ.get("SLURM_JOB_NUM_NODES", 0)), max(run.spec.nodes for run in plan.runs)
        if nodes < needed:
            found = f"this one has {nodes}" if nodes else "this shell is in none"
            raise UsageError(f"launcher.in_allocation needs an allocation of {plural(needed, 'node')}, and {found}.")


def write_scripts(plan: Plan, runs: list[PlannedRun], output: Path) -> list[batches.Batch]:
    launcher = plan.launcher
    if launcher.in_allocation or not runs:
        return []
    found = batches.group(runs, launcher, launcher.array_limit or Slurm().array_limit())
    for batch in found:
        batches.write_batch(output, batch, launcher)
    if launcher.detach:
        batches.write_controller(output, launcher)
    return found


def describe(plan: Plan, found: list[batches.Batch], output: Path) -> str:
    if plan.launcher.in_allocation:
        return "SLURM: every run is a step of this allocation"
    jobs, hours = sum(len(batch.jobs) for batch in found), batches.gpu_hours(found, plan.launcher)
    cost = (
        "GPU-hours with no bound, since there is no time limit" if hours is None else f"at most {hours:,.4g} GPU-hours"
    )
    if hours and plan.launcher.retries:
        cost += f" ({hours * (plan.launcher.retries + 1):,.4g} if every run needs all its retries)"
    controller = " and a controller" if plan.launcher.detach else ""
    return (
        f"SLURM: {plural(jobs, 'job')} in {plural(len(found), 'script')}{controller}, {cost}: {output / job_files.HOME}"
    )


def under_way(output: Path) -> bool:
    """Whether jobs were submitted from this folder for a launch that was neither finished nor cancelled."""
    return (output / job_files.LEDGER).exists() and not (output / job_files.CANCELLED).exists()


def prepare(plan: Plan, missing: list[PlannedRun], output: Path) -> list[batches.Batch]:
    shutil.rmtree(output / job_files.HOME, ignore_errors=True)
    (output / job_files.JOB_LOGS).mkdir(parents=True)
    for run in missing:
        (output / run.folder / job_files.ENDING).unlink(missing_ok=True)
        shutil.rmtree(output / run.folder / job_files.ATTEMPTS, ignore_errors=True)
    freeze(plan, output)
    found = write_scripts(plan, missing, output)
    if not plan.launcher.in_allocation:
        Ledger([Entry(batch) for batch in found]).save(output)
    return found


def detach(plan: Plan, output: Path) -> str:
    """Submits the controller, unless it is there already, and returns its job's id."""
    slurm, script = Slurm(secrets(plan)), output / job_files.CONTROLLER
    try:
        waiting = (queued.job for queued in live_jobs(output, slurm) if queued.script == str(script))
        return next(waiting, None) or slurm.submit(script)
    except SlurmError as error:
        raise OSError(f"the controller job was not accepted: {error}") from None


def drive(plan: Plan, jobs: list[Job], output: Path, listener: Listener, *, owner: bool) -> None:
    """Ctrl-C cancels the jobs of the shell that launched them. Any other end leaves them to be collected."""
    slurm = Slurm(secrets(plan) if owner else None)
    try:
        Driver(output, jobs, plan.launcher, listener, slurm).run()
    except KeyboardInterrupt as stop:
        if isinstance(stop, Stopped) or not owner:
            raise Stopped(f"The jobs go on. To finish the launch: collect {output}") from None
        with contextlib.suppress(SlurmError):
            cancel_launch(output, slurm)
        raise


def run_in_allocation(plan: Plan, jobs: list[Job], output: Path, listener: Listener) -> None:
    os.environ.update(secrets(plan))
    head, faults = Head(output, plan.launcher), dict[str, Fault | None]()
    for job in jobs:
        if job.run.after and (cause := faults.get(job.run.after.folder)):
            ending = job_files.Ending(not_started(job, cause))
        else:
            listener.started(job, "srun")
            with contextlib.suppress(JobEnding):
                head.run([job.run.folder])
            ending = job_files.read_ending(job.folder) or job_files.Ending(
                Fault("cancelled", "SLURM cancelled its step", job_files.ATTEMPTS)
            )
        faults[job.run.folder] = listener.ended(job, ending.fault, ending.seconds)


def has_jobs(output: Path) -> bool:
    """A scheduler that does not answer may still have some."""
    try:
        return under_way(output) and bool(live_jobs(output, Slurm()))
    except SlurmError:
        return True
