"""The terminal. Nothing that a user wrote is ever read as markup."""

import os
import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

_STYLES = {
    "pass": "green",
    "fail": "red",
    "error": "yellow",
    "skipped": "dim",
    "not_checked": "dim",
    "pending": "blue",
    "good": "green",
    "bad": "red",
    "found": "green",
    "not_found": "yellow",
    "known failure": "magenta",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone must not end the launch, nor change its exit code."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def make_console() -> Console:
    width = None if sys.stdout.isatty() else 10_000  # a log's lines are not wrapped
    return _Console(markup=False, highlight=False, emoji=False, width=width)


def badge(verdict: str) -> Text:
    return Text(verdict.replace("_", " ").upper(), style=f"bold {_STYLES[verdict]}")


def print_rows(console: Console, rows: list[tuple[Text | str, ...]], *, indent: int = 2) -> None:
    """Aligned columns, of which the last may wrap."""
    table = Table.grid(padding=(0, 2))
    for _ in rows[0][1:]:
        table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for first, *rest in rows:
        table.add_row(Text(" " * indent) + first, *rest)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        console.print(Text.from_ansi(line.rstrip()), soft_wrap=True)


def size(count: float) -> str:
    unit, scale = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20)
    return f"{count / scale:,.{2 if count < 100 * scale else 0}f} {unit}" if count else "0"
