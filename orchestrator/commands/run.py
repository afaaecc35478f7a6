"""The two things that can be done with a request: plan it, or launch it."""

import dataclasses
import time
from pathlib import Path

from rich.console import Console

from orchestrator.commands.conclusion import conclude
from orchestrator.config.schema import Config, Request
from orchestrator.engine.result import Result
from orchestrator.engine.runner import Runner
from orchestrator.errors import UsageError
from orchestrator.history import nights
from orchestrator.history.goldens import Goldens
from orchestrator.launchers.local.scheduler import run_locally
from orchestrator.launchers.slurm import cluster
from orchestrator.plan.build import build_plan
from orchestrator.plan.machine import Machine, this_machine
from orchestrator.plan.spec import Plan
from orchestrator.plan.stored import save_plan
from orchestrator.record import files
from orchestrator.report.plan_view import show_plan
from orchestrator.report.progress import RunProgress
from orchestrator.store import output
from orchestrator.store.cache import Cache, default_cache_dir
from orchestrator.store.folder import choose_folder, write_plan
from orchestrator.store.keys import Keys


def plan_only(request: Request, console: Console) -> None:
    plan = _planned(request, this_machine(request.config.launcher), fetch_weights=False)
    folder = choose_folder(request)
    with output.claim(folder, None):
        write_plan(request, plan, folder)
        show_plan(console, plan, folder, most_rows=None)
        if plan.launcher.name == "slurm":
            scripts = cluster.write_scripts(plan, list(plan.runs), folder.resolve())
            console.print(cluster.describe(plan, scripts, folder), soft_wrap=True)
    console.print("Nothing was started.")


def _cache(config: Config) -> Cache | None:
    """Which nodes a job will get is not known beforehand, so a cluster's runs have no key that can be trusted."""
    folder = Path(config.cache_dir).expanduser() if config.cache_dir else default_cache_dir()
    return (
        Cache(folder, int(config.cache_max_gb * 2**30))
        if config.cache is not False and config.launcher.name == "local"
        else None
    )


def _run_on_cluster(plan: Plan, folder: Path, runner: Runner, console: Console, *, adopted: bool) -> bool:
    """Returns whether the runs have ended, which those of a detached launch have not."""
    jobs = runner.missing(keep_faults=adopted)
    if not adopted:
        scripts = cluster.prepare(plan, [job.run for job in jobs], folder)
        console.print(f"  {cluster.describe(plan, scripts, folder)}", soft_wrap=True)
    if plan.launcher.in_allocation:
        cluster.run_in_allocation(plan, jobs, folder, runner)
    elif jobs and plan.launcher.detach:
        job = cluster.detach(plan, folder)
        console.print(f"Job {job} carries the launch on. Use status, collect or cancel with {folder}", soft_wrap=True)
        return False
    elif jobs:
        cluster.drive(plan, jobs, folder, runner, owner=True)
    return True


def _run_here(plan: Plan, runner: Runner, machine: Machine) -> None:
    try:
        if jobs := runner.missing():
            run_locally(jobs, plan.launcher, machine, runner)
    finally:
        runner.trim_cache()


def _planned(request: Request, machine: Machine, *, fetch_weights: bool) -> Plan:
    plan = build_plan(request, machine, fetch_weights=fetch_weights)
    plan = dataclasses.replace(plan, metadata=nights.launch_metadata(request, plan))
    if plan.metadata.golden.dir:
        Goldens(plan).require_all()
    return plan


def launch(request: Request, console: Console) -> Result | None:
    """None for a launch that was detached."""
    began, machine = time.monotonic(), this_machine(request.config.launcher)
    plan = _planned(request, machine, fetch_weights=True)
    if plan.launcher.name == "slurm":
        cluster.check_cluster(plan)
    with nights.history_lock(request, plan.metadata) as folder:
        return _launch_in(folder, request, plan, machine, console, began)


def _launch_in(
    folder: Path, request: Request, plan: Plan, machine: Machine, console: Console, began: float
) -> Result | None:
    config, on_cluster, fingerprints = request.config, plan.launcher.name == "slurm", Keys(machine)
    keys = {run.folder: fingerprints.key(run.spec) for run in plan.runs}
    judged = [(pair.name, pair.level, repr(pair.checks)) for pair in plan.pairs]
    with output.claim(folder, files.digest([judged, keys, plan.launcher.name])):
        finished = (folder / output.RESULT).exists()
        if finished and not all(run.spec.may_cache for run in plan.runs):
            raise UsageError(
                f"output_dir={folder} holds a result, which fresh runs would overwrite. "
                "Choose another, or reuse its runs with cache=true."
            )
        for stale in (output.RESULT, output.REPORT, output.JUNIT, output.SUMMARY):
            (folder / stale).unlink(missing_ok=True)
        adopted = on_cluster and not finished and cluster.under_way(folder)
        if not adopted:
            write_plan(request, plan, folder)
            save_plan(folder, plan, keys)
            if plan.metadata.golden.dir:
                Goldens(plan).copy_into(folder)
        show_plan(console, plan, folder)
        with RunProgress(console, len(plan.runs)).shown() as progress:
            runner = Runner(plan, folder, keys, progress, _cache(config), None if on_cluster else fingerprints)
            if not on_cluster:
                _run_here(plan, runner, machine)
            elif not _run_on_cluster(plan, folder.resolve(), runner, console, adopted=adopted):
                return None
        return conclude(plan, folder, runner.outcomes, began, console)
