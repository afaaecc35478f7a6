"""What happens once a launch's runs have ended, wherever that is seen: goldens, the history, the reports."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from orchestrator.engine.hooks import Hooks
from orchestrator.engine.result import Result
from orchestrator.history import nights
from orchestrator.history.goldens import Goldens
from orchestrator.plan.spec import Plan
from orchestrator.report.publish import publish

if TYPE_CHECKING:
    from orchestrator.engine.judging import Review


class Conclusion(Hooks):
    def __init__(self, console: Console) -> None:
        self._console = console

    def review(self, plan: Plan, folder: Path) -> "Review | None":
        return Goldens(plan, folder).judge if plan.metadata.golden.dir else None

    def conclude(self, result: Result) -> Result:
        news = False
        try:
            if result.plan.metadata.series:
                result, news = nights.record(result)
        except OSError as error:
            mend = f"`collect {result.folder}` tries again."
            self._console.print(f"The history could not be written ({error}). {mend}", soft_wrap=True)
            result = nights.unrecorded(result, error)
        publish(result)
        if news and (problem := nights.notify(result)):
            self._console.print(problem, soft_wrap=True)
        return result
