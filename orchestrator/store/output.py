"""A launch's output folder, which is never taken from other results."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.errors import UsageError
from orchestrator.record import files

RESULT = "result.json"
REPORT, JUNIT, SUMMARY = "report.html", "junit.xml", "summary.md"
BISECTION = "bisect.json"
OUTPUTS = Path("outputs")
SHRUNK = "shrink.json"
CONFIG = "config.yaml"
RUNS = "runs"
_PLANNED = (files.SPEC, files.ACCELERATE_CONFIG, files.DEEPSPEED_CONFIG, files.COMMAND, files.DOCUMENTS)
_LOCK = ".twinrun.lock"
_UNKNOWN = "unknown"
_OURS = (RESULT, BISECTION, CONFIG, RUNS, "plan.json", "slurm", REPORT, JUNIT, SUMMARY)


def new_folder(parent: Path) -> Path:
    stem = parent / time.strftime("%Y-%m-%d_%H-%M-%S")
    stem.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = stem if number == 1 else stem.with_name(f"{stem.name}_{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _marked_launch(folder: Path) -> str | None:
    """The launch's identity in the folder's marker, which is None for a plan. Raises ValueError for a damaged one."""
    marker = files.read_json(folder / files.OUTPUT_MARKER)
    if not (isinstance(marker, dict) and isinstance(marker.get("launch", 0), str | None)):
        raise ValueError("the marker names no launch")
    return marker["launch"]


def _holder(folder: Path) -> str | None:
    """The identity of the launch whose runs are here; None if there is at most a plan."""
    has_files = any((folder / name).exists() for name in _OURS)
    try:
        launch = _marked_launch(folder)
    except OSError:
        return _UNKNOWN if has_files else None
    except ValueError:
        if has_files:
            raise UsageError(
                f"{folder / files.OUTPUT_MARKER} is damaged, so output_dir={folder} may hold other results, "
                "which are never overwritten. Choose another folder."
            ) from None
        return None
    if launch:
        return launch
    # Someone may have run a plan's files by hand.
    left = (path for path in (folder / RUNS).rglob("*") if path.is_file() and path.name not in _PLANNED)
    return _UNKNOWN if (folder / RESULT).exists() or any(left) else None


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
        lock = FileLock(folder / _LOCK, blocking=False)
        lock.acquire()
    except Timeout:
        raise UsageError(f"output_dir={folder} is in use by another launch. Choose another folder.") from None
    except OSError as error:
        raise UsageError(f"output_dir={folder} cannot be written: {error.strerror}.") from None
    try:
        _refuse_other_results(folder, identity)
        if _holder(folder) is None:
            for planned in (RUNS, "slurm"):
                shutil.rmtree(folder / planned, ignore_errors=True)
        files.write_json(folder / files.OUTPUT_MARKER, {"format_version": files.FORMAT_VERSION, "launch": identity})
        yield
    finally:
        lock.release()


def in_use(folder: Path) -> bool:
    with contextlib.suppress(Timeout), FileLock(folder / _LOCK, blocking=False):
        return False
    return True


@contextlib.contextmanager
def hold(folder: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Takes over an earlier launch's folder, after whoever has it now."""
    if in_use(folder):
        waiting()
    with FileLock(folder / _LOCK):
        yield
