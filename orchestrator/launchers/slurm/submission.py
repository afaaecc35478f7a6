"""Writes a launch's batch scripts, says what they will cost, and submits or cancels what the driver does not."""

import shutil
from pathlib import Path

from orchestrator.launchers.slurm import batches, job_files
from orchestrator.launchers.slurm.freeze import freeze, freeze_like_origin, secrets
from orchestrator.launchers.slurm.ledger import Entry, Ledger, cancel_launch, live_jobs, slurm_of
from orchestrator.launchers.slurm.resources import cluster_of
from orchestrator.launchers.slurm.scheduler_calls import Slurm, SlurmError
from orchestrator.launchers.slurm.site_defaults import find_site
from orchestrator.plan.follow_ups import MOST_FOLLOW_UPS, most_follow_up_runs
from orchestrator.plan.spec import Plan, PlannedRun
from orchestrator.record import files
from orchestrator.store.output import remove_slurm_files
from orchestrator.wording import plural


def write_scripts(plan: Plan, runs: list[PlannedRun], output: Path, stem: str = "batch") -> list[batches.Batch]:
    """The batches of these runs, each with its script written."""
    launcher = plan.launcher
    if launcher.in_allocation or not runs:
        return []
    site = find_site(launcher, Slurm(cluster_of(launcher)))
    found = batches.group(runs, launcher, launcher.array_limit or site.array_limit, stem)
    for batch in found:
        batches.write_batch(output, batch, launcher, site)
    if launcher.detach:
        batches.write_controller(output, launcher)
    return found


def _follow_up_batches(plan: Plan) -> list[batches.Batch]:
    """As many jobs as follow-ups can come to. Packed, each round of them takes one, and its noise another."""
    runs = most_follow_up_runs(plan)
    if runs and plan.launcher.pack:
        return batches.group(runs, plan.launcher, 1) * 2 * MOST_FOLLOW_UPS
    return [batch for run in runs for batch in batches.group([run], plan.launcher, 1)]


def _cost(plan: Plan, found: list[batches.Batch]) -> str:
    follow_ups = _follow_up_batches(plan)
    candidates = batches.group(list(plan.stoppable), plan.launcher, 1) if plan.stoppable else []
    hours, retries = batches.gpu_hours([*found, *candidates, *follow_ups], plan.launcher), plan.launcher.retries
    if hours is None:
        return "GPU-hours with no bound, since there is no time limit"
    remarks = []
    if spare := batches.gpu_hours(follow_ups, plan.launcher):
        remarks.append(f"{spare:,.4g} of them for follow-ups, which run only if they are needed")
    if hours and retries:
        remarks.append(f"{hours * (retries + 1):,.4g} if every run needs all its retries")
    return f"at most {hours:,.4g} GPU-hours" + (f" ({'; '.join(remarks)})" if remarks else "")


def describe(plan: Plan, found: list[batches.Batch], output: Path) -> str:
    if plan.launcher.in_allocation:
        return "SLURM: every run is a step of this allocation"
    jobs = plural(sum(len(batch.jobs) for batch in found), "job")
    scripts = plural(len(found), "script") + (" and a controller" if plan.launcher.detach else "")
    return f"SLURM: {jobs} in {scripts}, {_cost(plan, found)}: {output / job_files.HOME}"


def cancel(output: Path) -> int:
    """The number of jobs that were cancelled."""
    try:
        return cancel_launch(output, slurm_of(output))
    except SlurmError as error:
        raise OSError(f"the jobs of {output} could not be cancelled: {error}") from None


def _forget_attempts(folder: Path) -> None:
    (folder / job_files.ENDING).unlink(missing_ok=True)
    shutil.rmtree(folder / job_files.ATTEMPTS, ignore_errors=True)


def prepare(plan: Plan, missing: list[PlannedRun], output: Path) -> list[batches.Batch]:
    """The batches of the missing runs, ready to be submitted from a folder that holds nothing of earlier jobs."""
    if (output / job_files.CANCELLED).exists():
        cancel(output)  # an earlier scancel may have failed, and its jobs would take the new scripts for their own
    remove_slurm_files(output)
    (output / job_files.JOB_LOGS).mkdir(parents=True, exist_ok=True)
    for run in (*missing, *plan.stoppable):
        _forget_attempts(output / run.folder)
    if cluster := cluster_of(plan.launcher):
        files.write_bytes(output / job_files.CLUSTER, cluster.encode())
    freeze(plan, output)
    found = write_scripts(plan, missing, output)
    if not plan.launcher.in_allocation:
        Ledger([Entry(batch) for batch in found]).save(output)
    return found


def add(plan: Plan, runs: list[PlannedRun], output: Path) -> None:
    """Enters in the ledger those of these runs that have no job yet, as a follow-up's have not."""
    ledger = None if plan.launcher.in_allocation else Ledger.load(output)
    entered = {name for entry in ledger.entries for job in entry.batch.jobs for name in job} if ledger else set()
    new = [run for run in runs if run.folder not in entered]
    for run in new:
        if run.spec.origin:
            _forget_attempts(output / run.folder)
            freeze_like_origin(run, output)
    if ledger and new:
        ledger.entries += map(Entry, write_scripts(plan, new, output, f"follow-up-{len(ledger.entries)}"))
        ledger.save(output)


def submit_controller(plan: Plan, output: Path) -> str:
    """The id of the controller's job, which is submitted unless it is there already."""
    slurm, script = slurm_of(output, secrets(plan)), output / job_files.CONTROLLER
    try:
        waiting = (queued.job for queued in live_jobs(output, slurm) if queued.script == str(script))
        return next(waiting, None) or slurm.submit(script)
    except SlurmError as error:
        raise OSError(f"the controller job was not accepted: {error}") from None
