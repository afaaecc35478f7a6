"""Live progress: a bar for each running run on a terminal, plain lines anywhere else."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from orchestrator.engine.progress import Progress
from orchestrator.plan.spec import Plan, PlannedRun
from orchestrator.report.plan_view import show_plan

_LINE_EVERY = 10.0  # seconds between a run's plain progress lines


class ConsoleProgress(Progress):
    def __init__(self, console: Console) -> None:
        self._console, self._total, self._ended = console, 0, 0
        columns = (
            TextColumn("  {task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        self._bars = Bars(*columns, console=console, transient=True, refresh_per_second=5)
        self._tasks: dict[str, TaskID] = {}
        self._last_line: dict[str, float] = {}

    def planned(self, plan: Plan, folder: Path) -> None:
        show_plan(self._console, plan, folder)

    @contextlib.contextmanager
    def running(self, count: int) -> Iterator[None]:
        self._total, self._ended = count, 0
        with self._bars if self._console.is_terminal else contextlib.nullcontext():
            yield

    def say(self, text: str) -> None:
        self._console.print(f"  {text}", style="dim", soft_wrap=True)

    def _plain_line(self, run: PlannedRun, text: str) -> None:
        self._last_line[run.folder] = time.monotonic()
        if not self._console.is_terminal:
            self.say(f"{run.name}: {text}")

    def started(self, run: PlannedRun, how: str) -> None:
        if run.folder not in self._tasks:
            self._tasks[run.folder] = self._bars.add_task(run.name, total=run.spec.steps)
        self._plain_line(run, f"started ({how})")

    def reached(self, run: PlannedRun, step: int) -> None:
        self._bars.update(self._tasks[run.folder], completed=step - 1)
        if time.monotonic() - self._last_line[run.folder] > _LINE_EVERY:
            self._plain_line(run, f"step {step}" + (f" of {run.spec.steps}" if run.spec.steps else ""))

    def ended(self, run: PlannedRun, how: str) -> None:
        if run.folder in self._tasks:
            self._bars.remove_task(self._tasks.pop(run.folder))
        self._ended += 1
        self.say(f"{run.name}: {how} [{self._ended}/{self._total}]")
