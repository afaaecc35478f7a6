"""The two things that can be done with a request: plan it, or launch it."""

import time

from rich.console import Console

from orchestrator.config.schema import Request
from orchestrator.errors import UsageError
from orchestrator.launch.folder import choose_folder, write_plan
from orchestrator.launch.runner import Runner
from orchestrator.plan.build import build_plan
from orchestrator.plan.machine import this_machine
from orchestrator.record import files
from orchestrator.report.plan_view import show_plan
from orchestrator.report.progress import RunProgress
from orchestrator.report.result import Result, to_document
from orchestrator.store import output
from orchestrator.store.keys import Keys


def plan_only(request: Request, console: Console) -> None:
    plan = build_plan(request, this_machine(request.config.launcher), fetch_weights=False)
    folder = choose_folder(request)
    with output.claim(folder, None):
        write_plan(plan, folder)
    show_plan(console, plan, folder, most_rows=None)
    console.print("Nothing was started.")


def launch(request: Request, console: Console, flags: tuple[str, ...] = ()) -> Result:
    began, config = time.monotonic(), request.config
    machine = this_machine(config.launcher)
    plan = build_plan(request, machine, fetch_weights=True)
    keys, folder = Keys(machine), choose_folder(request)
    judged = [(pair.name, pair.level, repr(pair.checks)) for pair in plan.pairs]
    with output.claim(folder, files.digest([judged, [(run.folder, keys.key(run.spec)) for run in plan.runs]])):
        if not config.cache and (folder / output.RESULT).exists():
            raise UsageError(
                f"output_dir={folder} holds a result, which cache=false would overwrite. Choose another folder."
            )
        (folder / output.RESULT).unlink(missing_ok=True)
        write_plan(plan, folder)
        show_plan(console, plan, folder)
        with RunProgress(console, len(plan.runs)).shown() as progress:
            outcomes = Runner(plan, folder, keys, progress).finish_all(machine)
        from orchestrator.launch.judging import judge_plan  # imports torch

        pairs = judge_plan(plan, outcomes)
        seconds = time.monotonic() - began
        result = Result(name=request.name, folder=folder, pairs=pairs, outcomes=outcomes, flags=flags, seconds=seconds)
        files.write_json(folder / output.RESULT, to_document(result))
    return result
