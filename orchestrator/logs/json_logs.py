"""A JSON list, JSON Lines, `trainer_state.json`, and Megatron's golden values."""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.logs.columns import are_the_trainers, choose_column, norm_column, step_column
from orchestrator.logs.loss_log import Log, Row, Series, loss_series, optional_series, to_step, unzip

# Numbers stay text, which keeps the digits that were logged.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str)
_TRAINER_STATE = "trainer_state.json"


class NotJson(UsageError):
    """The text only starts as JSON does."""


def _null_steps(records: list[dict[str, Any]], column: str, step: str | None) -> frozenset[int]:
    """The steps whose loss is given as null. A record that lacks the key logs something else."""
    nulls = [record for record in records if record.get(column, 0) in (None, "")]
    if step is None:  # they can only be counted
        return frozenset(range(-len(nulls), 0))
    return frozenset(record[step] for record in nulls if type(record.get(step)) is int)


def _records(path: Path, kind: str, records: list[Any], asked: str | None) -> Log:
    types = set(map(type, records))
    if dict not in types:
        # twinrun's own losses.json, being strict JSON, has null for NaN.
        texts = ["nan" if loss is None else str(loss) for loss in records]
        return Log(path, kind, "loss", loss_series(path, range(1, len(texts) + 1), texts))
    if types != {dict}:
        raise UsageError(f"{path} mixes objects with other values.")
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    column, step = choose_column(path, names, asked), step_column(names)
    logged = [record for record in records if record.get(column) not in (None, "")]  # not those of evaluations
    steps = [record.get(step) for record in logged] if step else range(1, len(logged) + 1)
    if set(map(type, steps)) != {int}:
        steps = [to_step(path, number) for number in steps]

    def beside(name: str | None) -> Series | None:
        return optional_series(steps, [str(record.get(name)) for record in logged]) if name in names else None

    return Log(
        path,
        kind,
        column,
        loss_series(path, steps, [str(record[column]) for record in logged]),
        grad_norm=beside(norm_column(names, column)),
        epoch=beside("epoch"),
        null_steps=_null_steps(records, column, step) if len(logged) < len(records) else frozenset(),
        holds_means=kind == _TRAINER_STATE or are_the_trainers(names),
    )


def _megatron_rows(path: Path, metric: dict[str, Any]) -> list[Row]:
    values = metric["values"]
    if isinstance(values, list):
        steps = itertools.count(metric.get("start_step", 1), metric.get("step_interval", 1))
        values = dict(zip(steps, values, strict=False))
    rows = [(to_step(path, step), str(value)) for step, value in values.items()]
    # A leading "nan" is a step before a resume. A later one is a run that diverged.
    return list(itertools.dropwhile(lambda row: row[1] == "nan", rows))


def _megatron(path: Path, metrics: dict[str, Any], asked: str | None) -> Log:
    column = choose_column(path, list(metrics), asked)
    loss = loss_series(path, *unzip(_megatron_rows(path, metrics[column])))
    norm = norm_column(metrics, column)
    grad_norm = optional_series(*unzip(_megatron_rows(path, metrics[norm]))) if norm else None
    return Log(path, "Megatron golden values", column, loss, grad_norm)


def _lines(path: Path, text: str) -> list[Any]:
    filled = list(filter(None, text.split("\n")))
    with contextlib.suppress(json.JSONDecodeError):  # all at once is several times faster
        if len(records := _DECODER.decode(f"[{','.join(filled)}]")) == len(filled):
            return records
    records = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line := line.strip():
                records.append(_DECODER.decode(line))
        except json.JSONDecodeError as error:
            raise NotJson(f"{path}, line {number}: not JSON ({error.msg}).") from None
    return records


def read_json(path: Path, text: str, asked: str | None) -> Log:
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise NotJson(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        return _records(path, "JSON Lines", _lines(path, text), asked)
    if isinstance(document, list):
        return _records(path, "a JSON list", document, asked)
    if isinstance(document.get("log_history"), list):
        return _records(path, _TRAINER_STATE, document["log_history"], asked)
    metrics = {
        name: found
        for name, found in document.items()
        if isinstance(found, dict) and isinstance(found.get("values"), dict | list)
    }
    if metrics:
        return _megatron(path, metrics, asked)
    if series := [name for name, found in document.items() if isinstance(found, list)]:
        rows = itertools.zip_longest(*(document[name] for name in series))
        return _records(path, "JSON columns", [dict(zip(series, row, strict=True)) for row in rows], asked)
    return _records(path, "JSON Lines", [document], asked)
