"""CSV and TSV, as programs and spreadsheets write them, and torchtitan's columns of text."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs.columns import (
    are_the_trainers,
    choose_column,
    loss_columns,
    matching_columns,
    norm_column,
    step_column,
)
from orchestrator.logs.loss_log import Log, loss_series, optional_series, to_step
from orchestrator.logs.pattern import EXAMPLE

_HEAD = 50  # lines in which the header is looked for
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_FORMATS = {"\t": "TSV", ";": "CSV", ",": "CSV", "|": "CSV", None: "columns of text"}
_NULLS = ("", "null", "None")
_GROUPED = re.compile(r"\d{1,3}([.,' \u00a0\u202f]\d{3})+")


def _split(lines: Iterable[str], delimiter: str | None) -> Iterator[list[str]]:
    return map(str.split, lines) if delimiter is None else csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(line: str, delimiter: str | None) -> list[str]:
    return [cell.strip() for cell in next(_split([line.lstrip("# ")], delimiter), [])]


def _is_data(cells: list[str]) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in cells)


def _are_units(cells: list[str], upper: list[str], asked: str | None) -> bool:
    """Whether a row gives the units of the names in the row above it."""
    if len(cells) != len(upper) or _is_data(cells) or not matching_columns(upper, asked):
        return False
    return not matching_columns(cells, asked) or bool(step_column(upper) and not step_column(cells))


def _find_header(lines: list[str], asked: str | None) -> tuple[int, str | None, list[str]] | None:
    """The last line before the first of numbers, the delimiter, and the names. Titles and comments are passed over."""
    filled = [number for number, line in enumerate(lines[:_HEAD]) if line.strip(" \t,;|")]
    for above, number, below in zip([None, *filled], filled, filled[1:], strict=False):
        if lines[below].startswith("#"):
            continue
        for delimiter in _FORMATS:
            if delimiter is not None and delimiter not in lines[number]:
                continue
            names, values = _cells(lines[number], delimiter), _cells(lines[below], delimiter)
            if above is not None and _are_units(names, upper := _cells(lines[above], delimiter), asked):
                names = upper
            named = asked or step_column(names) or loss_columns(names)
            fits = delimiter is not None or len(values) in (len(names), 1)
            if named and fits and not _is_data(names) and _is_data(values):
                return number, delimiter, names
    return None


def _spelt_step(path: Path, step: str) -> int:
    if re.fullmatch(r"\d+[.,]000", step) and (step.endswith(".000") or not _GROUPED.fullmatch(step)):
        raise UsageError(f"{path}: the step {step!r} could be read in two ways. Save steps as plain numbers.")
    grouped = _GROUPED.fullmatch(step) and not step.endswith(".000")
    return to_step(path, re.sub(r"\D", "", step) if grouped else step.replace(",", "."))


def _rows(path: Path, lines: list[str], delimiter: str | None, names: list[str], column: str) -> Iterator[list[str]]:
    """The rows that reach as far as the loss and the step."""
    loss_at = names.index(column)
    last_needed = max(loss_at, names.index(step_column(names) or column))
    kept = (line for line in lines if not line.startswith("#"))
    for cells in _split(kept, delimiter if len(names) > 1 else None):
        if len(cells) > len(names) and any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(f"{path}: the row {cells} has more cells than the header {names}.")
        if len(cells) > last_needed:
            if cells[loss_at].strip() != column:  # a header may come again, in joined files
                yield cells
        elif cells and delimiter is None:
            raise UsageError(f"{path}: the row {' '.join(cells)!r} has no loss.")


def _without_units(rows: list[list[str]], names: list[str], column: str) -> list[list[str]]:
    """The rows, without a first one that has no number for its step or its loss, as `-,nats,1` has not."""
    step = step_column(names)
    if step and rows and not _is_data([rows[0][names.index(name)].strip() for name in (step, column)]):
        return rows[1:]
    return rows


def _to_log(path: Path, kind: str, rows: list[list[str]], names: list[str], column: str) -> Log:
    def cells(name: str, of: list[list[str]]) -> list[str]:
        at = names.index(name)
        return [row[at].strip() if at < len(row) else "" for row in of]

    def numbers(name: str) -> list[str]:
        return [cell.replace(",", ".") for cell in cells(name, logged)]

    # An empty cell is a step at which something else was logged.
    loss_at, step_name, norm = names.index(column), step_column(names), norm_column(names, column)
    logged = [row for row in rows if row[loss_at].strip() not in _NULLS]
    steps, null_steps = list(range(1, len(logged) + 1)), frozenset[int]()
    if step_name:
        steps = [int(step) if step.isdecimal() else _spelt_step(path, step) for step in cells(step_name, logged)]
    if step_name and len(logged) < len(rows):
        null_steps = frozenset(int(step) for step in cells(step_name, rows) if step.isdecimal()).difference(steps)
    loss = loss_series(path, steps, numbers(column))
    grad_norm = optional_series(steps, numbers(norm)) if norm else None
    return Log(path, kind, column, loss, grad_norm, null_steps=null_steps, holds_means=are_the_trainers(names))


def _delimiter_in(row: str) -> str | None:
    """The sign between the cells of a row of numbers; None for white space."""
    for sign in filter(None, _FORMATS):
        if sign in row and " " not in row.replace(f"{sign} ", ""):
            return sign
    return None


def _guess_header(path: Path, row: str) -> tuple[str | None, list[str]]:
    """The delimiter and the names of a table that starts with this row: a loss, or a step and a loss."""
    delimiter = _delimiter_in(row)
    cells = _cells(row, delimiter)
    may_be_decimal_comma = delimiter == "," and "." not in row
    if len(cells) not in (1, 2) or not all(map(_NUMBER.fullmatch, cells)) or may_be_decimal_comma:
        raise UsageError(
            f"{path} is not a loss log that twinrun can read. "
            f"A table needs a header with step and loss. For other lines, give --pattern, as in {EXAMPLE}."
        )
    return delimiter, ["step", "loss"][-len(cells) :]


def has_header(text: str, asked: str | None) -> bool:
    return _find_header(text.split("\n", _HEAD), asked) is not None


def read_table(path: Path, text: str, asked: str | None) -> Log:
    lines = text.replace("\u2212", "-").split("\n")
    if header := _find_header(lines, asked):
        number, delimiter, names = header
        lines = lines[number + 1 :]
    else:
        lines = [line for line in lines if line.strip() and not line.startswith("#")]
        delimiter, names = _guess_header(path, lines[0] if lines else "")
    column = choose_column(path, names, asked)
    try:
        rows = list(_rows(path, lines, delimiter, names, column))
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}.") from None
    return _to_log(path, _FORMATS[delimiter], _without_units(rows, names, column), names, column)
