"""A bisection, as `bisect.json` holds it and the terminal shows it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.text import Text

from orchestrator.plan.spec import Plan
from orchestrator.record import files
from orchestrator.report.console import badge
from orchestrator.report.progress import ConsoleProgress
from orchestrator.secrets import Secrets
from orchestrator.store import output

Mark = Literal["good", "bad", "skipped"]

_MOST_FILES = 20


@dataclass(frozen=True)
class Try:
    revision: str
    label: str
    subject: str
    verdict: Mark
    reason: str
    dir: str | None  # its launch, under the bisection's folder


@dataclass(frozen=True)
class Further:
    """What the first bad revision does not explain of the bad end."""

    differs: bool | None  # None if that could not be checked
    reason: str
    dir: str | None
    command: str | None  # which finds the next change

    @property
    def sentence(self) -> str:
        if self.differs:
            return f"The bad end also differs in a further way. {self.reason}"
        return f"Whether the bad end differs in a further way could not be checked. {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Bisection:
    format_version: int = 1
    kind: str
    name: str
    good: str
    bad: str
    has_feature: bool
    first_bad: str | None = None
    last_good: str | None = None
    reason: str
    subject: str = ""
    files: tuple[str, ...] = ()
    diagnosis: tuple[str, ...] = ()
    further: Further | None = None
    suspects: tuple[str, ...] = ()  # where skipped revisions leave more than one
    tried: tuple[Try, ...] = ()
    command: str

    @property
    def state(self) -> str:
        return "found" if self.first_bad else "not_found"

    @property
    def listed_files(self) -> str:
        more = f", and {len(self.files) - _MOST_FILES:,} more" if self.files[_MOST_FILES:] else ""
        return ", ".join(self.files[:_MOST_FILES]) + more


def write_json(bisection: Bisection, folder: Path) -> None:
    files.write_json(folder / output.BISECTION, Secrets().hide(dataclasses.asdict(bisection)))


class BisectionProgress(ConsoleProgress):
    """A line as each try begins and ends, with its runs between them."""

    def planned(self, plan: Plan, folder: Path) -> None:
        """Every try has much the same plan."""

    def trying(self, number: int, label: str, subject: str, role: str) -> None:
        self._console.print(f"Try {number} ({role}): {label} {subject}".rstrip(), soft_wrap=True)

    def tried(self, entry: Try) -> None:
        reason = "" if entry.verdict == "good" else f": {entry.reason}"
        line = Text("  ") + badge(entry.verdict) + Text(f" {entry.label}{reason}", style="not bold default")
        self._console.print(line, soft_wrap=True)


def show_bisection(console: Console, bisection: Bisection, folder: Path) -> None:
    lines = [f"subject: {bisection.subject}"] if bisection.subject else []
    lines += [f"files: {bisection.listed_files}"] if bisection.files else []
    lines += [*bisection.diagnosis[:1], *(f"- {finding}" for finding in bisection.diagnosis[1:])]
    if further := bisection.further:
        lines.append(further.sentence)
        lines += [f"To find that change: {further.command}"] if further.command else []
    console.print()
    console.print(badge(bisection.state) + Text(f": {bisection.reason}", style="not bold default"), soft_wrap=True)
    for line in lines:
        console.print(f"  {line}", soft_wrap=True)
    report = folder / output.REPORT
    console.print(f"\nSee {report if report.exists() else folder / output.BISECTION}", soft_wrap=True)
