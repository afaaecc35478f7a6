"""The command with no name: plan, launch, judge, report."""

import contextlib
from pathlib import Path

from rich.console import Console

from orchestrator.commands.conclusion import Conclusion
from orchestrator.commands.plan import as_requested
from orchestrator.config.schema import Request
from orchestrator.engine.evaluate import evaluate
from orchestrator.engine.result import Result
from orchestrator.history import nights
from orchestrator.history.goldens import Goldens
from orchestrator.plan.spec import Plan
from orchestrator.report.progress import ConsoleProgress
from orchestrator.store.folder import write_plan


class _Launch(Conclusion):
    def __init__(self, request: Request, console: Console) -> None:
        super().__init__(console)
        self._request = request

    def amend(self, plan: Plan) -> Plan:
        return as_requested(plan, self._request)

    def folder(self, plan: Plan, asked: Path | None) -> contextlib.AbstractContextManager[Path]:
        return nights.history_lock(self._request, plan.metadata)

    def write(self, plan: Plan, folder: Path) -> None:
        write_plan(self._request, plan, folder)
        if plan.metadata.golden.dir:
            Goldens(plan).copy_into(folder)


def launch(request: Request, console: Console) -> Result | None:
    """The result, with its reports written; None for a launch that was detached."""
    return evaluate(request.points, progress=ConsoleProgress(console), hooks=_Launch(request, console))
