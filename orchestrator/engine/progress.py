"""How the engine tells of what it is doing."""

import contextlib
from pathlib import Path

from orchestrator.plan.spec import Plan, PlannedRun


class Progress:
    """A listener that ignores everything. One that shows something overrides these methods."""

    def planned(self, plan: Plan, folder: Path) -> None:
        """The plan has been written to its folder, and nothing has been started."""

    def running(self, count: int) -> contextlib.AbstractContextManager[object]:
        """A context that lasts while this many runs are being obtained."""
        return contextlib.nullcontext()

    def say(self, text: str) -> None:
        """A line for the user."""

    def started(self, run: PlannedRun, how: str) -> None:
        """An attempt at the run has begun."""

    def reached(self, run: PlannedRun, step: int) -> None:
        """The run is in this step."""

    def ended(self, run: PlannedRun, how: str) -> None:
        """The run has ended, was reused, or is not needed."""
