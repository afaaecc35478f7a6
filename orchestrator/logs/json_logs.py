"""A JSON list, JSON Lines, `trainer_state.json`, and Megatron's golden values."""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.logs.loss_log import Log, build_log, choose_column, columns, step_column, to_step

# Numbers stay text, which keeps the digits that were logged.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=str)


def _records(path: Path, kind: str, records: list[Any], asked: str | None) -> Log:
    types = set(map(type, records))
    if dict not in types:
        # twinrun's own losses.json, being strict JSON, has null for NaN.
        texts = ["nan" if loss is None else str(loss) for loss in records]
        return build_log(path, kind, "loss", range(1, len(texts) + 1), texts)
    if types != {dict}:
        raise UsageError(f"{path} mixes objects with other values.")
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    column, step = choose_column(path, names, asked), step_column(names)
    logged = [record for record in records if record.get(column) not in (None, "")]  # not those of evaluations
    steps = [record.get(step) for record in logged] if step else range(1, len(logged) + 1)
    if set(map(type, steps)) != {int}:
        steps = [to_step(path, number) for number in steps]
    return build_log(path, kind, column, steps, [str(record[column]) for record in logged])


def _megatron(path: Path, metrics: dict[str, Any], asked: str | None) -> Log:
    column = choose_column(path, list(metrics), asked)
    values = metrics[column]["values"]
    if isinstance(values, list):
        steps = itertools.count(metrics[column].get("start_step", 1), metrics[column].get("step_interval", 1))
        values = dict(zip(steps, values, strict=False))
    rows = [(to_step(path, step), str(loss)) for step, loss in values.items()]
    # A leading "nan" is a step before a resume. A later one is a run that diverged.
    rows = list(itertools.dropwhile(lambda row: row[1] == "nan", rows))
    return build_log(path, "Megatron golden values", column, *columns(rows))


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
            raise UsageError(f"{path}, line {number}: not JSON ({error.msg}).") from None
    return records


def read_json(path: Path, text: str, asked: str | None) -> Log:
    try:
        document = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        return _records(path, "JSON Lines", _lines(path, text), asked)
    if isinstance(document, list):
        return _records(path, "a JSON list", document, asked)
    if isinstance(document.get("log_history"), list):
        return _records(path, "trainer_state.json", document["log_history"], asked)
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
