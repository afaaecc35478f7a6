"""Reads several logs. Long ones are read side by side, since each keeps a core busy for seconds."""

import multiprocessing
import signal
from pathlib import Path

from orchestrator.logs.detect import read_log
from orchestrator.logs.loss_log import Log

Source = tuple[Path, str | None, str | None]  # a log's path, its column and its pattern
_LONG_BYTES = 10 * 2**20
_MOST_READERS = 4  # each takes several times its file's size in memory


def _leave_signals_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_DFL)


def read_logs(sources: list[Source]) -> list[Log]:
    long_logs = sum(path.is_file() and path.stat().st_size > _LONG_BYTES for path, _, _ in sources)
    if long_logs < 2:
        return [read_log(*source) for source in sources]
    readers = min(long_logs, _MOST_READERS)
    with multiprocessing.get_context("fork").Pool(readers, _leave_signals_to_the_parent) as pool:
        return pool.starmap(read_log, sources, chunksize=1)
