"""MLflow's file store: a file for each metric, whose lines hold a time, a value and a step."""

import re
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs.columns import are_the_trainers, choose_column, norm_column
from orchestrator.logs.console_formats import NUMBER
from orchestrator.logs.loss_log import Log
from orchestrator.logs.repeats import settle, settle_norms
from orchestrator.textfile import read_text

_FORMAT = "MLflow metrics"
# The time is in milliseconds. A data set's name and digest may follow the step.
_LINE = re.compile(rf"^ *\d{{13}}[ \t]+({NUMBER})[ \t]+(-?\d+)(?: \S+ \S+)? *$", re.MULTILINE | re.IGNORECASE)


def is_metric_file(text: str) -> bool:
    return bool(_LINE.match(text[:1000].lstrip()))


def metrics_folder(path: Path) -> Path | None:
    """The folder of metric files, given that folder or its run's."""
    return next((folder for folder in (path / "metrics", path) if folder.name == "metrics" and folder.is_dir()), None)


def _rows(path: Path, text: str) -> tuple[list[int], list[str]]:
    rows = _LINE.findall(text)
    if not rows or len(rows) != sum(map(bool, map(str.strip, text.split("\n")))):
        number = next((at for at, line in enumerate(text.split("\n"), 1) if line.strip() and not _LINE.match(line)), 1)
        raise UsageError(f"{path}, line {number}: an MLflow metric file has a time, a value and a step on each line.")
    steps = [int(step) for _, step in rows]
    if not any(steps):  # what MLflow writes when it is given none
        steps = list(range(1, len(rows) + 1))
    return steps, [value for value, _ in rows]


def read_metric_file(path: Path, text: str) -> Log:
    loss, notes = settle(path, *_rows(path, text))
    return Log(path, _FORMAT, path.name, loss, notes=notes)


def read_metrics_folder(folder: Path, asked: str | None) -> Log:
    names = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    column = choose_column(folder, names, asked)
    loss, notes = settle(folder / column, *_rows(folder / column, read_text(folder / column)))
    grad_norm = None
    if norm := norm_column(names, column):
        grad_norm = settle_norms(folder / norm, *_rows(folder / norm, read_text(folder / norm)))
    return Log(folder, _FORMAT, column, loss, grad_norm, holds_means=are_the_trainers(names), notes=notes)
