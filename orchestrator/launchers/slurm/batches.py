"""Groups runs into job arrays, and writes their batch scripts with submitit."""

import itertools
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from submitit.slurm.slurm import _as_sbatch_flag, _make_sbatch_string

from orchestrator.config.schema import LauncherConfig
from orchestrator.launchers.slurm import job_files
from orchestrator.launchers.slurm.resources import (
    JobShape,
    asks_for_memory,
    cpus_for,
    gpus_in_sbatch_options,
    hours,
    job_shape,
    memory_for,
    sbatch_options,
)
from orchestrator.launchers.slurm.site_defaults import Site
from orchestrator.plan.spec import PlannedRun
from orchestrator.record import files

_CONTROLLER_MINUTES = 10  # at the least, since it asks to be requeued a minute before its limit


@dataclass(frozen=True)
class Batch:
    name: str
    shape: JobShape
    jobs: list[list[str]]  # for each job of the array, the folders of the runs that it makes in turn
    memory: int = 0  # the MiB that its largest run should have on each node


def _shape(run: PlannedRun, launcher: LauncherConfig) -> JobShape:
    return job_shape(run.spec.world_size, run.spec.device, launcher)


def _memory(runs: list[PlannedRun]) -> int:
    return max(memory_for(run.spec) for run in runs)


def _jobs(runs: list[PlannedRun], launcher: LauncherConfig) -> list[list[PlannedRun]]:
    """A baseline's noise runs follow it in its job, where they find the libraries imported and need not queue."""
    jobs: dict[str, list[PlannedRun]] = {}
    for run in runs:
        job = jobs.get(run.folder.rpartition(f"/{files.NOISE}/")[0]) if run.spec.noise else None
        if job and run.after in (None, *job) and _shape(run, launcher) == _shape(job[0], launcher):
            job.append(run)
        else:
            jobs[run.folder] = [run]
    return list(jobs.values())


def group(runs: list[PlannedRun], launcher: LauncherConfig, array_limit: int, stem: str = "batch") -> list[Batch]:
    """A run that resumes another goes in a later batch, or later in the same job."""
    if launcher.pack:
        shapes = [_shape(run, launcher) for run in runs]
        largest = JobShape(*(max(getattr(shape, field) for shape in shapes) for field in ("nodes", "ranks", "gpus")))
        return [Batch(f"{stem}-1", largest, [[run.folder for run in runs]], _memory(runs))]

    def kind(job: list[PlannedRun]) -> tuple[int, JobShape]:
        return len(job[0].chain), _shape(job[0], launcher)

    jobs = _jobs(runs, launcher)
    # Half the cap, so that one array can be queued while the one before it drains.
    size = min(array_limit, launcher.max_jobs if len(jobs) <= launcher.max_jobs else max(1, launcher.max_jobs // 2))
    batches: list[Batch] = []
    for (_, shape), alike in itertools.groupby(sorted(jobs, key=kind), kind):
        waiting = list(alike)
        for start in range(0, len(waiting), size):
            array = waiting[start : start + size]
            folders = [[run.folder for run in job] for job in array]
            batches.append(Batch(f"{stem}-{len(batches) + 1}", shape, folders, max(map(_memory, array))))
    return batches


def _script(output: Path, launcher: LauncherConfig, options: dict[str, object], role: list[str]) -> str:
    """An option set to null or false is left out, whoever set it first."""
    logs = str(output / job_files.JOB_LOGS).replace("%", "%%")
    place = {key: getattr(launcher, key) for key in ("partition", "account", "qos", "time")}
    log = f"{logs}/{'%A_%a' if 'array' in options else '%j'}.log"
    chosen = {"job-name": "twinrun", "output": log, "open-mode": "append", "requeue": True} | place | options
    command = "exec " + shlex.join([sys.executable, str(output / job_files.CODE / "slurm_role.py"), *role])
    # submitit's own header has flags that cannot be taken out, such as a wckey, which some sites reject.
    body = _make_sbatch_string(command, "-", setup=list(launcher.setup), use_srun=False).partition("\n\n# setup")[2]
    flags = {key: value for key, value in chosen.items() if value is not None and value is not False}
    header = "".join(f"{_as_sbatch_flag(key, value)}\n" for key, value in flags.items())
    return f"#!/bin/bash\n{header}\n# setup{body}"


def _memory_option(batch: Batch, launcher: LauncherConfig, site: Site) -> str | None:
    """The value of --mem. twinrun asks only for more than the site would give, never for less."""
    if asks_for_memory(launcher):
        return launcher.mem
    given = site.default_memory(cpus_for(batch.shape, launcher), batch.shape.gpus)
    return f"{batch.memory // 1024}G" if batch.memory > given else None


def _resources(batch: Batch, launcher: LauncherConfig, site: Site) -> dict[str, object]:
    shape, own = batch.shape, sbatch_options(launcher.sbatch)
    gpus = f"{launcher.gpu_type}:{shape.gpus}" if launcher.gpu_type else shape.gpus
    return {
        "nodes": shape.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": cpus_for(shape, launcher),
        "gpus-per-node": gpus if shape.gpus and not gpus_in_sbatch_options(launcher) else None,
        "mem": _memory_option(batch, launcher, site),
        "constraint": launcher.constraint,
        **({"array": f"0-{len(batch.jobs) - 1}"} if len(batch.jobs) > 1 else {}),
    } | own


def script_of(output: Path, batch: Batch) -> Path:
    return output / job_files.HOME / f"{batch.name}.sh"


def write_batch(output: Path, batch: Batch, launcher: LauncherConfig, site: Site) -> None:
    files.write_json(script_of(output, batch).with_suffix(".json"), batch.jobs)
    script = _script(output, launcher, _resources(batch, launcher, site), ["head", str(output), batch.name])
    files.write_bytes(script_of(output, batch), script.encode())


def write_controller(output: Path, launcher: LauncherConfig) -> None:
    """The small CPU job that carries a detached launch on. It requeues itself when its time is nearly up."""
    short = (hours(launcher.time) or 1) * 60 < _CONTROLLER_MINUTES
    options: dict[str, object] = {
        "job-name": "twinrun-controller",
        "nodes": 1,
        "cpus-per-task": 1,
        "mem": "4G",
        "signal": "B:USR1@60",
    }
    options |= {"time": _CONTROLLER_MINUTES} if short else {}
    script = _script(output, launcher, options | sbatch_options(launcher.controller), ["controller", str(output)])
    files.write_bytes(output / job_files.CONTROLLER, script.encode())


def gpu_hours(batches: list[Batch], launcher: LauncherConfig) -> float | None:
    """The most that one attempt at every run can take; None if the jobs have no time limit."""
    gpus = 0
    for batch in batches:
        # Unless they are packed, runs that find no time left in their job get jobs of their own.
        jobs = len(batch.jobs) if launcher.pack else sum(map(len, batch.jobs))
        gpus += batch.shape.nodes * batch.shape.gpus * jobs
    limit = hours(sbatch_options(launcher.sbatch).get("time", launcher.time))
    if not gpus:
        return 0.0
    return gpus * limit if limit else None
