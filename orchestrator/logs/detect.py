"""Finds a log's format from its content."""

import gc
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs.events import read_events
from orchestrator.logs.json_logs import read_json
from orchestrator.logs.loss_log import Log
from orchestrator.logs.tables import read_table
from orchestrator.textfile import MAX_BYTES, read_text


def read_log(path: Path, column: str | None = None) -> Log:
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder.")
    if (path / "trainer_state.json").is_file():
        path = path / "trainer_state.json"
    found = sorted(path.glob("*tfevents*")) if path.is_dir() else [path]
    if not found:
        raise UsageError(f"{path} is neither a run folder, nor a folder with trainer_state.json or TensorBoard events.")
    if sum(file.stat().st_size for file in found) > MAX_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a log. Keep only its steps and losses."
        )
    if "tfevents" in found[0].name:
        return read_events(path, column)
    text = read_text(path)
    gc.disable()  # which would look at each of a million rows again and again
    try:
        return (read_json if text.lstrip()[:1] in ("[", "{") else read_table)(path, text, column)
    finally:
        gc.enable()
