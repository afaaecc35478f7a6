"""Lays pairs out as matrices: by the axes of their grid, and by night."""

import json
import math
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.result import Past
from orchestrator.history.trend import past_of
from orchestrator.plan.names import axis_name, axis_value
from orchestrator.report.words import Document

_WIDEST = 12


@dataclass(frozen=True)
class Matrix:
    title: str
    down: list[str]  # the names of the axes
    across: list[str]
    columns: list[tuple[str, ...]]
    rows: dict[tuple[str, ...], list[Document | None]]


def _column_axes(values: dict[str, int]) -> list[str]:
    """The last axes, for as long as the matrix stays about square."""
    chosen: list[str] = []
    for key in reversed(values):
        width = math.prod(values[axis] for axis in (*chosen, key))
        if width <= _WIDEST and (not chosen or width**2 <= math.prod(values.values())):
            chosen.insert(0, key)
    return chosen


def _matrix(title: str, pairs: list[Document]) -> Matrix | None:
    keys = dict.fromkeys(key for pair in pairs for key in pair["axes"])
    values = {key: len({json.dumps(pair["axes"].get(key)) for pair in pairs}) for key in keys}
    across = _column_axes(values)
    down = [key for key in keys if key not in across]

    def place(pair: Document, axes: list[str]) -> tuple[str, ...]:
        return tuple(axis_value(key, pair["axes"][key]) if key in pair["axes"] else "" for key in axes)

    cells = {(place(pair, down), place(pair, across)): pair for pair in pairs}
    if not (down and across) or len(cells) < len(pairs):
        return None
    rows = dict.fromkeys(row for row, _ in cells)
    columns = list(dict.fromkeys(column for _, column in cells))
    return Matrix(
        title=title,
        down=[axis_name(key) or key for key in down],
        across=[axis_name(key) or key for key in across],
        columns=columns,
        rows={row: [cells.get((row, column)) for column in columns] for row in rows},
    )


def matrices(pairs: list[Document]) -> tuple[list[Matrix], list[Document]]:
    """A matrix for each grid of two axes or more, and the other pairs."""
    groups: dict[str, list[Document]] = {}
    for pair in pairs:
        groups.setdefault(pair["group"], []).append(pair)
    found = {title: _matrix(title, members) for title, members in groups.items()}
    return list(filter(None, found.values())), [pair for pair in pairs if found[pair["group"]] is None]


def night_table(past: Past, pairs: list[Document]) -> dict[str, Any]:
    states = []
    for pair in pairs:
        seen = {night.started: then for night, then in past_of(pair["name"], len(pairs) == 1, past.nights)}
        states.append((pair, [seen.get(night.started) for night in past.nights]))
    return {"columns": list(zip(past.nights, past.missed, strict=True)), "rows": states}
