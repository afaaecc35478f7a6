"""A launch's output folder, which is never taken from other results."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.errors import UsageError
from orchestrator.record import files

MARKER = ".twinrun.json"
RESULT = "result.json"
CONFIG = "config.yaml"
RUNS = "runs"
_OURS = (RESULT, CONFIG, RUNS, "report.html", "junit.xml", "summary.md")


def new_folder(name: str) -> Path:
    stem = Path("outputs", name, time.strftime("%Y-%m-%d_%H-%M-%S"))
    stem.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = stem if number == 1 else stem.with_name(f"{stem.name}_{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _holder(folder: Path) -> str | None:
    """The identity of the launch whose runs are here; None if there is at most a plan."""
    try:
        return files.read_json(folder / MARKER)["launch"]
    except (OSError, ValueError, KeyError, TypeError):
        return "unknown" if any((folder / name).exists() for name in _OURS) else None


def _refuse_other_results(folder: Path, identity: str | None) -> None:
    if _holder(folder) not in (None, identity):
        raise UsageError(
            f"output_dir={folder} holds other results, which are never overwritten. Choose another folder. "
            "(A launch goes on in its folder only while its config, code and libraries stay the same.)"
        )


@contextlib.contextmanager
def claim(folder: Path, identity: str | None) -> Iterator[None]:
    """Holds the folder for one launch. A plan has no identity, so anything may replace it."""
    try:
        _refuse_other_results(folder, identity)
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".twinrun.lock", blocking=False)
        lock.acquire()
    except Timeout:
        raise UsageError(f"output_dir={folder} is in use by another launch. Choose another folder.") from None
    except OSError as error:
        raise UsageError(f"output_dir={folder} cannot be written: {error.strerror}.") from None
    try:
        _refuse_other_results(folder, identity)
        if _holder(folder) is None:
            shutil.rmtree(folder / RUNS, ignore_errors=True)
        files.write_json(folder / MARKER, {"format_version": files.FORMAT_VERSION, "launch": identity})
        yield
    finally:
        lock.release()
