"""The `plan` command."""

import dataclasses

from rich.console import Console

from orchestrator.config.schema import Request
from orchestrator.history import nights
from orchestrator.history.goldens import Goldens
from orchestrator.launchers.registry import launcher_for
from orchestrator.plan.build import build_plan
from orchestrator.plan.names import script_name
from orchestrator.plan.spec import Plan
from orchestrator.report.plan_view import show_plan
from orchestrator.store import output
from orchestrator.store.folder import choose_folder, write_plan


def _name(plan: Plan, request: Request) -> str:
    scripts = {script_name(pair.baseline.spec.program.file) for pair in plan.pairs}
    return scripts.pop() if request.name == "script" and len(scripts) == 1 else request.name


def as_requested(plan: Plan, request: Request) -> Plan:
    """The plan with the request's name, history and goldens. A golden that is missing is refused."""
    metadata = nights.launch_metadata(request, plan)
    plan = dataclasses.replace(plan, name=_name(plan, request), program=request.program, metadata=metadata)
    if metadata.golden.dir:
        Goldens(plan).require_all()
    return plan


def plan_only(request: Request, console: Console) -> None:
    launcher = launcher_for(request.config.launcher)
    plan = as_requested(build_plan(request, launcher, fetch_weights=False), request)
    folder = choose_folder(request)
    with output.claim(folder, None, [run.folder for run in plan.runs]):
        write_plan(request, plan, folder)
        show_plan(console, plan, folder, most_rows=None)
        if preview := launcher.preview(plan, folder.resolve()):
            console.print(preview, soft_wrap=True)
    console.print("Nothing was started.")
