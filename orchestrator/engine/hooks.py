"""Where a caller of the engine can add to what it does."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.engine.result import Result
from orchestrator.plan.spec import Plan
from orchestrator.plan.write import write_run

if TYPE_CHECKING:
    from orchestrator.engine.judging import Review


class Hooks:
    """Adds nothing. The `run` and `collect` commands override these for goldens, the history and the reports."""

    def amend(self, plan: Plan) -> Plan:
        """The plan that is to run. Nothing has been written yet."""
        return plan

    def folder(self, plan: Plan, asked: Path | None) -> contextlib.AbstractContextManager[Path]:
        """A context that gives the output folder, and lasts until the result is complete."""
        if asked is None:
            raise ValueError("evaluate() needs a folder")
        return contextlib.nullcontext(asked)

    def write(self, plan: Plan, folder: Path) -> None:
        for run in plan.runs:
            write_run(run, folder)

    def review(self, plan: Plan, folder: Path) -> "Review | None":
        """A second look at each judged pair, if there is to be one."""
        return None

    def conclude(self, result: Result) -> Result:
        """The final result. The folder is still held."""
        return result
