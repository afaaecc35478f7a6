"""Judges what already exists: two run folders, or two loss logs."""

import shlex
import time
from pathlib import Path
from typing import Any

from orchestrator.checks.verdict import Judgement
from orchestrator.config.schema import Checks, Request, Tolerance
from orchestrator.engine.result import Given, PairResult, Result
from orchestrator.engine.threads import one_thread
from orchestrator.errors import UsageError
from orchestrator.logs.detect import read_log
from orchestrator.logs.loss_log import Log
from orchestrator.plan.spec import Plan
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Run, open_run
from orchestrator.report.publish import publish
from orchestrator.store import output
from orchestrator.store.folder import choose_folder


def _open(path: Path, column: str | None) -> Run | Log:
    if (path / output.RESULT).exists():
        raise UsageError(f"{path} is a whole launch. Give one of the folders under {path / output.RUNS}.")
    if not (path / files.SPEC).exists():
        return read_log(path, column)
    try:
        return open_run(path)
    except BadRecord as error:
        raise UsageError(f"{error}.") from None


def _describe(side: Run | Log) -> dict[str, Any]:
    if isinstance(side, Log):
        return {"dir": str(side.path), "cached": False, "world_size": None, "device": None}
    return {"dir": str(side.folder), "cached": False, "world_size": side.spec.world_size, "device": side.spec.device}


def _judge(ours: Run | Log, theirs: Run | Log, request: Request) -> Judgement:
    from orchestrator.checks.logs import judge_logs  # these import torch
    from orchestrator.engine.judging import judge_folders

    checks = request.config.checks
    if isinstance(ours, Run) and isinstance(theirs, Run):
        return judge_folders(ours, theirs, checks)
    first, second = (side if isinstance(side, Log) else read_log(side.folder / files.LOSSES) for side in (ours, theirs))
    asked = any(line.startswith("checks.require=") for line in request.points[0].overrides)
    if checks.sensitivity or checks.level not in (None, "exact"):
        raise UsageError("A loss log has no gradients. Of the checks' keys, set checks.loss, or checks.level=exact.")
    if checks.level == "exact":
        checks = Checks(loss=Tolerance(rtol=0.0, atol=0.0), require=checks.require)
    return judge_logs(first, second, checks, list(checks.require) if asked else [])


def check_keys(keys: list[str]) -> None:
    for key in keys:
        if not (key.startswith("checks.") or key == "output_dir"):
            raise UsageError(f"`compare` judges runs that exist, so it takes only checks.* and output_dir, not {key}.")


def compare(paths: list[Path], columns: list[str], request: Request) -> Result:
    began = time.monotonic()
    if len(request.points) > 1 or len(columns) > 2:
        raise UsageError(
            "`compare` judges one pair: it takes no sweep, and --column once for both logs, or once for each."
        )
    named: list[str | None] = [columns[0], columns[-1]] if columns else [None, None]
    if paths[0].resolve() == paths[1].resolve() and named[0] == named[1]:
        raise UsageError(f"Both sides are {paths[0]}. Give two runs, or two columns of one log with --column.")
    ours, theirs = (_open(path, column) for path, column in zip(paths, named, strict=True))
    asked = [word for column in columns for word in ("--column", column)]
    command = [*request.program, "compare", *map(str, paths), *asked, *request.points[0].overrides]
    point = Given(f"{paths[0].name} against {paths[1].name}", _describe(ours), _describe(theirs), shlex.join(command))
    with one_thread():
        pair = PairResult(point, _judge(ours, theirs, request))
    folder = choose_folder(request)
    plan = Plan(name=request.name, program=request.program, launcher=request.config.launcher, points=(), runs=())
    with output.claim(folder, files.digest([repr(pair)])):
        result = Result(plan=plan, folder=folder, pairs=[pair], outcomes={}, seconds=time.monotonic() - began)
        publish(result)
    return result
