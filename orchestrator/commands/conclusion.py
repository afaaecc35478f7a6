"""What happens once a launch's runs have ended, wherever that is seen: judging, the history, the reports."""

import os
import time
from pathlib import Path

from rich.console import Console

from orchestrator.engine.result import Outcome, Result
from orchestrator.history import nights
from orchestrator.history.goldens import Goldens
from orchestrator.launchers.slurm import job_files
from orchestrator.plan.spec import Plan
from orchestrator.report.publish import publish


def conclude(plan: Plan, folder: Path, outcomes: dict[str, Outcome], began: float, console: Console) -> Result:
    from orchestrator.engine.judging import judge_plan  # imports torch

    pairs = judge_plan(plan, outcomes, Goldens(plan, folder).judge if plan.metadata.golden.dir else None)
    result = Result(plan=plan, folder=folder, pairs=pairs, outcomes=outcomes, seconds=time.monotonic() - began)
    news = False
    try:
        if plan.metadata.series:
            result, news = nights.record(result)
    except OSError as error:
        console.print(f"The history could not be written ({error}). `collect {folder}` tries again.", soft_wrap=True)
        result = nights.unrecorded(result, error)
    if plan.launcher.name == "slurm":  # but for the log of the controller, which is still being written
        own = f"{os.environ.get('SLURM_JOB_ID')}.log"
        plan.secrets().hide_in(log for log in (folder / job_files.JOB_LOGS).glob("*") if log.name != own)
    publish(result)
    if news and (problem := nights.notify(result)):
        console.print(problem, soft_wrap=True)
    return result
