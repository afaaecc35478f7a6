"""CSV and TSV, as programs and spreadsheets write them, and torchtitan's columns of text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs.loss_log import Log, Row, build_log, choose_column, columns, loss_columns, step_column, to_step

_HEAD = 50  # lines in which the header is looked for
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_FORMATS = {"\t": "TSV", ";": "CSV", ",": "CSV", "|": "CSV", None: "columns of text"}
_GROUPED = re.compile(r"\d{1,3}([.,' \u00a0\u202f]\d{3})+")


def _split(lines: Iterable[str], delimiter: str | None) -> Iterator[list[str]]:
    return map(str.split, lines) if delimiter is None else csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(line: str, delimiter: str | None) -> list[str]:
    return [cell.strip() for cell in next(_split([line.lstrip("# ")], delimiter), [])]


def _is_data(cells: list[str]) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in cells)


def _find_header(lines: list[str], asked: str | None) -> tuple[int, str | None, list[str]] | None:
    """The last line of names before the first of numbers, which passes over titles and comments."""
    filled = [number for number, line in enumerate(lines[:_HEAD]) if line.strip(" \t,;|")]
    for number, below in itertools.pairwise(filled):
        if lines[below].startswith("#"):
            continue
        for delimiter in _FORMATS:
            if delimiter is not None and delimiter not in lines[number]:
                continue
            names, values = _cells(lines[number], delimiter), _cells(lines[below], delimiter)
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


def _rows(path: Path, lines: list[str], delimiter: str | None, names: list[str], column: str) -> Iterator[Row]:
    step_name, loss_at = step_column(names), names.index(column)
    step_at, count = names.index(step_name) if step_name else None, 0
    last_needed = max(loss_at, step_at or 0)
    kept = (line for line in lines if not line.startswith("#"))
    for cells in _split(kept, delimiter if len(names) > 1 else None):
        if len(cells) > len(names) and any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(f"{path}: the row {cells} has more cells than the header {names}.")
        # An empty cell is a step at which something else was logged. A header may come again, in joined files.
        if len(cells) > last_needed and (loss := cells[loss_at].strip()) not in ("", column):
            count += 1
            step = str(count) if step_at is None else cells[step_at].strip()
            yield int(step) if step.isdecimal() else _spelt_step(path, step), loss.replace(",", ".")
        elif 0 < len(cells) <= last_needed and delimiter is None:
            raise UsageError(f"{path}: the row {' '.join(cells)!r} has no loss.")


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
        raise UsageError(f"{path} is not a loss log that twinrun can read. Give it a header with step and loss.")
    return delimiter, ["step", "loss"][-len(cells) :]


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
        return build_log(
            path, _FORMATS[delimiter], column, *columns(list(_rows(path, lines, delimiter, names, column)))
        )
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}.") from None
