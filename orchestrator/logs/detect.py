"""Finds a log's format from its content."""

import gc
import re
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs import mlflow
from orchestrator.logs.console import read_console
from orchestrator.logs.events import read_events
from orchestrator.logs.json_logs import NotJson, read_json
from orchestrator.logs.loss_log import Log
from orchestrator.logs.pattern import read_by_pattern
from orchestrator.logs.tables import has_header, read_table
from orchestrator.textfile import MAX_BYTES, read_text

# Console output may start with a bracket too, as `[rank0]:` and `{'loss': 3.1}` do.
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{"\]]|null|NaN|-?Infinity|[-+.\deE]+\s*[,\]]))')
_LINE_OF_TEXT = re.compile(r'^(?!\s*(\{"|\[\{|$))', re.MULTILINE)


def _read_text(path: Path, text: str, column: str | None) -> Log:
    if _STARTS_AS_JSON.match(text):
        try:
            return read_json(path, text, column)
        except NotJson:
            if _LINE_OF_TEXT.search(text) and (log := read_console(path, text, column)):
                return log
            raise
    if mlflow.is_metric_file(text):
        return mlflow.read_metric_file(path, text)
    log = read_console(path, text, column)
    if log and (len(log.losses) > 1 or not has_header(text, column)):  # a table's title may name a step and a loss
        return log
    return read_table(path, text, column)


def read_log(path: Path, column: str | None = None, pattern: str | None = None) -> Log:
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder.")
    if pattern is not None and path.is_dir():
        raise UsageError(f"{path} is a folder, and --pattern reads a text file.")
    if (path / "trainer_state.json").is_file():
        path = path / "trainer_state.json"
    found = sorted(path.glob("*tfevents*")) if path.is_dir() else [path]
    if not found and (metrics := mlflow.metrics_folder(path)):
        return mlflow.read_metrics_folder(metrics, column)
    if not found:
        raise UsageError(
            f"{path} is neither a run folder, nor a folder with trainer_state.json, TensorBoard events "
            "or MLflow metrics."
        )
    if sum(file.stat().st_size for file in found) > MAX_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a log. Keep only its steps and losses."
        )
    if "tfevents" in found[0].name:
        return read_events(path, column)
    # Ranks that write at once cut each other's characters, and on a network disk they leave holes of NUL bytes.
    text = read_text(path, errors="replace").replace("\0", "")
    gc.disable()  # which would look at each of a million rows again and again
    try:
        return _read_text(path, text, column) if pattern is None else read_by_pattern(path, text, pattern)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a loss log.") from None
    finally:
        gc.enable()
