"""Reads the user's data file into the clean JSON Lines that each run folder carries."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.record import files
from orchestrator.textfile import read_lines, read_start, read_text

_IGNORED = -100
_CHARACTERS_PER_TOKEN = 32  # more than any tokenizer reaches on average
_FORMS = 'Each line should hold "text", or "prompt" and "completion", or "input_ids" (and perhaps "labels").'
_ARRAY_OF_DOCUMENTS = re.compile(r'\s*\[\s*[{\["]')  # an array of numbers is one document's token ids
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zip", ".zst", ".bin", ".npy", ".xlsx")


@dataclass(frozen=True, eq=False)
class Documents:
    lines: str
    largest_id: int  # -1 if there are no token ids
    has_text: bool

    @functools.cached_property
    def digest(self) -> str:
        return files.digest(self.lines)


def _are_ids(values: Any, also: int = 0) -> bool:
    return isinstance(values, list) and all(type(value) is int and (value >= 0 or value == also) for value in values)


def _document(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        record = {"text" if isinstance(record, str) else "input_ids": record}
    record = {key.strip().lower(): value for key, value in record.items() if value is not None}
    if "input_ids" in record:
        ids, labels = record["input_ids"], record.get("labels", record["input_ids"])
        if not _are_ids(ids):
            raise ValueError("input_ids should be a list of whole numbers, none negative.")
        if not _are_ids(labels, _IGNORED) or len(labels) != len(ids):
            raise ValueError(f"labels should hold a token id or {_IGNORED} for each of the input_ids.")
        mask = record.get("attention_mask", [1] * len(ids))
        if not _are_ids(mask) or len(mask) != len(ids):
            raise ValueError("attention_mask should hold a 0 or a 1 for each of the input_ids.")
        kept = [index for index, real in enumerate(mask) if real]
        return {"input_ids": [ids[index] for index in kept], "labels": [labels[index] for index in kept]}
    prompt, text = (record.get("prompt"), record["completion"]) if "completion" in record else ("", record.get("text"))
    if not (isinstance(prompt, str) and isinstance(text, str)):
        raise ValueError(_FORMS)
    (prompt + text).encode()  # a lone surrogate would fail in the tokenizer
    return {"prompt": prompt, "text": text}


def _is_json(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict | list)
    except ValueError:
        return False


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg}). {_FORMS}") from None


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record of the file, with its place."""
    as_json: bool | None = path.suffix.lower() in (".jsonl", ".json", ".ndjson") or None
    if _ARRAY_OF_DOCUMENTS.match(read_start(path)) and (as_json or _is_json(read_text(path))):
        for number, record in enumerate(_parse(path, read_text(path), 1), start=1):
            yield f"item {number}", record
        return
    for number, line in enumerate(read_lines(path), start=1):
        if line := line.strip():
            as_json = _is_json(line) if as_json is None else as_json
            yield f"line {number}", _parse(path, line, number) if as_json else line


def _documents(path: Path) -> Iterator[dict[str, Any]]:
    try:
        for place, record in _records(path):
            try:
                document = _document(record)
            except ValueError as error:
                raise UsageError(f"{path}, {place}: {error}") from None
            if document.get("text", "").strip() or len(document.get("input_ids", ())) > 1:
                yield document
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be data. {_FORMS}") from None


def read_documents(name: str, *, rows: int, seq_len: int, packing: bool) -> Documents:
    """Only as much of the file as the run can use is read."""
    path = Path(name)
    if not path.is_file():
        raise UsageError(f"data.path={name}: no such file.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(f"data.path={name}: convert it to plain text or JSON Lines. {_FORMS}")
    chosen, filled = [], 0
    for document in _documents(path):
        chosen.append(document)
        tokens = len(document.get("input_ids", ())) or 1 + len(document["text"]) // _CHARACTERS_PER_TOKEN
        filled += min(tokens, seq_len) if packing else seq_len
        if filled >= rows * seq_len * (2 if packing else 1):  # a packed row drops what does not fit it
            break
    if not chosen:
        raise UsageError(f"data.path={name}: the file holds no text or token ids.")
    ids = (token for document in chosen for key in ("input_ids", "labels") for token in document.get(key, ()))
    return Documents(
        lines="".join(json.dumps(document) + "\n" for document in chosen),
        largest_id=max(ids, default=-1),
        has_text=any("text" in document for document in chosen),
    )
