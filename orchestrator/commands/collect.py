"""What can be done with a launch from another shell, later: look at it, finish it, or stop it."""

import contextlib
import time
from pathlib import Path

from rich.console import Console

from orchestrator.commands.conclusion import conclude
from orchestrator.engine.result import Result
from orchestrator.engine.runner import Runner
from orchestrator.errors import UsageError
from orchestrator.launchers.slurm import cluster, job_files
from orchestrator.launchers.slurm.ledger import Ledger, cancel_launch, live_jobs
from orchestrator.launchers.slurm.scheduler_calls import Slurm, SlurmError, require_slurm
from orchestrator.launchers.watch import step_reached
from orchestrator.plan.spec import Plan, PlannedRun
from orchestrator.plan.stored import load_plan
from orchestrator.record import files
from orchestrator.record.run import BadRecord, open_run
from orchestrator.report.console import badge, print_rows
from orchestrator.report.progress import RunProgress
from orchestrator.report.words import state
from orchestrator.store import output
from orchestrator.wording import plural


def _job_states(folder: Path) -> dict[str, str]:
    """By the folder of each run that is in a job."""
    if not (folder / job_files.LEDGER).exists():
        return {}
    ledger = Ledger.load(folder)
    with contextlib.suppress(SlurmError):
        found = ledger.find(folder, Slurm().queue())
        return {
            name: f"job {queued.job} is {queued.state.lower()}"
            + (f" ({queued.reason})" if queued.state == "PENDING" else "")
            for entry in ledger.entries
            for index, names in enumerate(entry.batch.jobs)
            if (queued := found.get((entry.batch.name, index)))
            for name in names
        }
    return {}


def _run_state(folder: Path, run: PlannedRun, jobs: dict[str, str]) -> str:
    own = folder / run.folder
    ending = job_files.read_ending(own)
    with contextlib.suppress(BadRecord):
        ending = job_files.Ending(open_run(own).fault)
    if ending:
        return f"{ending.fault.kind.replace('_', ' ')}: {ending.fault.message}" if ending.fault else "done"
    step = step_reached((job_files.attempts(own) or [own])[-1])
    return jobs.get(run.folder, "started" if step else "waiting") + (f", at step {step}" if step else "")


def _is_carried_on(folder: Path) -> bool:
    with contextlib.suppress(SlurmError):
        jobs = live_jobs(folder, Slurm()) if (folder / job_files.CONTROLLER).exists() else []
        if any(queued.script.endswith(job_files.CONTROLLER) for queued in jobs):
            return True
    return output.in_use(folder)


def status(folder: Path, console: Console) -> str:
    """Returns the launch's verdict, or `pending`."""
    folder = folder.resolve()
    plan, _ = load_plan(folder)
    if (folder / output.RESULT).exists():
        result = files.read_json(folder / output.RESULT)
        print_rows(console, [(pair["name"], badge(state(pair)), pair["reason"]) for pair in result["pairs"]])
        console.print(badge(result["verdict"]), str(folder / output.RESULT), soft_wrap=True)
        return result["verdict"]
    jobs = _job_states(folder)
    print_rows(console, [(run.name, _run_state(folder, run, jobs)) for run in plan.runs])
    mend = f"`collect {folder}` finishes it" if (folder / job_files.LEDGER).exists() else "Run its command again"
    console.print(
        badge("pending"),
        "under way" if _is_carried_on(folder) else f"Nothing is carrying it on. {mend}.",
        soft_wrap=True,
    )
    return "pending"


def _finish(plan: Plan, keys: dict[str, str], folder: Path, console: Console) -> Result:
    began = time.monotonic()
    with output.hold(folder, waiting=lambda: console.print("Waiting for the launcher that is at work in this folder.")):
        with RunProgress(console, len(plan.runs)).shown() as progress:
            runner = Runner(plan, folder, keys, progress)
            if jobs := runner.missing(keep_faults=True):
                if not (folder / job_files.LEDGER).exists():
                    raise UsageError(
                        f"{plural(len(jobs), 'run')} of this launch did not finish. Run its command again."
                    )
                require_slurm()
                cluster.drive(plan, jobs, folder, runner, owner=False)
        return conclude(plan, folder, runner.outcomes, began, console)


def collect(folder: Path, console: Console) -> Result:
    folder = folder.resolve()
    return _finish(*load_plan(folder), folder, console)


def cancel(folder: Path, console: Console) -> Result:
    """What had finished is still judged."""
    folder = folder.resolve()
    plan, keys = load_plan(folder)
    if not (folder / output.RESULT).exists():
        if not (folder / job_files.LEDGER).exists():
            raise UsageError(f"{folder} has submitted no jobs. Stop a launch on this machine with Ctrl-C.")
        require_slurm()
        try:
            console.print(f"Cancelled {plural(cancel_launch(folder, Slurm()), 'job')}.")
        except SlurmError as error:
            raise OSError(f"the jobs could not be cancelled: {error}") from None
    return _finish(plan, keys, folder, console)
