"""A launch's output folder. It is never taken from other results, and only what twinrun made in it is removed."""

import contextlib
import itertools
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.errors import UsageError
from orchestrator.notices import warn
from orchestrator.record import files
from orchestrator.worker.overlay.loans import LEDGER, end_loans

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
GOLDEN_COPIES = "golden_copies"
_SLURM = "slurm"
_OF_A_LAUNCH = (RESULT, BISECTION, "plan.json", REPORT, JUNIT, SUMMARY)  # a plan writes none of these
_OURS = (*_OF_A_LAUNCH, CONFIG, RUNS, _SLURM)
_SLURM_FILES = re.compile(
    r"ledger\.json|cancelled|cluster|controller\.sh|(batch|follow-up-\d+)-\d+\.(sh|json)"
    r"|logs/\d+(_\d+)?\.log|code/slurm_role\.py"
)
_made: set[Path] = set()  # the folders that this process has made


def _make(folder: Path, *, exist_ok: bool) -> None:
    missing = [path.absolute() for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=exist_ok)
    _made.update(missing)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def give_up(folder: Path) -> None:
    """Removes the folder of a command that was refused, and those above it, if they were made for it."""
    _remove_if_empty(*(path for path in (folder.absolute(), *folder.absolute().parents) if path in _made))


def new_folder(parent: Path) -> Path:
    stem = parent / time.strftime("%Y-%m-%d_%H-%M-%S")
    _make(parent, exist_ok=True)
    for number in itertools.count(1):
        folder = stem if number == 1 else stem.with_name(f"{stem.name}_{number}")
        with contextlib.suppress(FileExistsError):
            _make(folder, exist_ok=False)
            break
    return folder


def _is_run(folder: Path) -> bool:
    """Whether twinrun planned a run in this folder."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return not folder.is_symlink() and {"format_version", "side"} <= set(files.read_json(folder / files.SPEC))
    return False


def _run_folders(folder: Path) -> list[Path]:
    return list(filter(_is_run, (folder / RUNS).glob("*")))


def remove_slurm_files(folder: Path) -> None:
    home = folder / _SLURM
    shutil.rmtree(home / "code" / "orchestrator", ignore_errors=True)
    for path in (*home.glob("*"), *home.glob("*/*")):
        if _SLURM_FILES.fullmatch(path.relative_to(home).as_posix()) and path.is_file():
            path.unlink()
    _remove_if_empty(home / "code", home / "logs", home)


def _remove_runs(folder: Path) -> None:
    for run in _run_folders(folder):
        shutil.rmtree(run, ignore_errors=True)
    _remove_if_empty(folder / RUNS)
    remove_slurm_files(folder)


def remove_launch(folder: Path) -> None:
    """Removes what a launch wrote, and its folder unless someone has put more there."""
    _remove_runs(folder)
    for path in (*(folder / GOLDEN_COPIES).glob("*.golden"), *(folder / name for name in (*_OF_A_LAUNCH, CONFIG))):
        path.unlink(missing_ok=True)
    for name in (files.OUTPUT_MARKER, _LOCK):
        (folder / name).unlink(missing_ok=True)
    _remove_if_empty(folder / GOLDEN_COPIES, folder)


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
    left = (path for run in _run_folders(folder) for path in run.rglob("*") if path.name not in _PLANNED)
    return _UNKNOWN if any((folder / name).exists() for name in _OF_A_LAUNCH) or any(map(Path.is_file, left)) else None


def _refuse_other_results(folder: Path, identity: str | None) -> None:
    if _holder(folder) not in (None, identity):
        raise UsageError(
            f"output_dir={folder} holds other results, which are never overwritten. Choose another folder. "
            "(A launch goes on in its folder only while its config, code and libraries stay the same.)"
        )


def _refuse_taken_names(folder: Path, runs: Collection[str]) -> None:
    """A run would empty parts of a folder that has its name, and so would one of its follow-ups."""
    names = {Path(run).parts[1] for run in runs}
    for path in (folder / RUNS).glob("*"):
        is_wanted = path.name in names or path.name.rpartition(".")[0] in names
        if is_wanted and not _is_run(path) and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(f"{path} is in the way of a run, and twinrun did not make it. Choose another output_dir.")


def _put_back_lent_files(folder: Path) -> None:
    end_loans(folder, lambda *_: True)
    shutil.rmtree(folder / files.KEPT, ignore_errors=True)


def _set_kept_files_aside(folder: Path) -> None:
    """Those of a launch that was killed are not put back, since their owner may have changed the files since."""
    kept = folder / files.KEPT
    if (kept / LEDGER).exists() and not (folder / _SLURM / "ledger.json").exists():
        aside = kept.rename(f"{kept}-{time.time_ns()}")
        warn(f"a launch was killed while files were lent to a program. {aside / LEDGER} lists their copies.")


@contextlib.contextmanager
def claim(folder: Path, identity: str | None, runs: Collection[str] = ()) -> Iterator[None]:
    """Holds the folder for one launch, whose `runs` will have these folders in it.

    A plan has no identity, so anything may replace it.
    """
    try:
        _refuse_other_results(folder, identity)
        _refuse_taken_names(folder, runs)
        _make(folder, exist_ok=True)
        found = set(folder.iterdir())
        lock = FileLock(folder / _LOCK, blocking=False)
        lock.acquire()
    except Timeout:
        raise UsageError(f"output_dir={folder} is in use by another launch. Choose another folder.") from None
    except OSError as error:
        raise UsageError(f"output_dir={folder} cannot be written: {error.strerror}.") from None
    marker = folder / files.OUTPUT_MARKER
    try:
        _refuse_other_results(folder, identity)
        if marker.exists() and _holder(folder) is None:
            _remove_runs(folder)
        _set_kept_files_aside(folder)
        files.write_json(marker, {"format_version": files.FORMAT_VERSION, "launch": identity})
        try:
            yield
        except UsageError:
            added = set(folder.iterdir()) - found
            if marker in added and {path.name for path in added} <= {files.OUTPUT_MARKER, _LOCK, BISECTION}:
                for path in added:
                    path.unlink()
                give_up(folder)
            raise
        except BaseException:
            _put_back_lent_files(folder)
            raise
        if (folder / RESULT).exists():  # or else the launch has detached, and its runs go on
            _put_back_lent_files(folder)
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
        if (folder / RESULT).exists():
            _put_back_lent_files(folder)
