"""One series of launches in a history folder. Each night is a file of its own, which appears by one rename."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from orchestrator.errors import UsageError
from orchestrator.record import files
from orchestrator.record.night import FORMAT_VERSION, Night
from orchestrator.store import output

_STAMPED = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(_\d+)?")
_NIGHT = TypeAdapter(Night)


class Series:
    def __init__(self, folder: Path) -> None:
        self.launches, self._folder = folder / "launches", folder
        self.unreadable: list[str] = []

    def _file(self, started: str) -> Path:
        return self._folder / "nights" / f"{started.replace(':', '-')}.json"

    def nights(self) -> list[Night]:
        """The oldest first. A file that cannot be read is left where it is."""
        found = []
        for path in sorted((self._folder / "nights").glob("[0-9]*.json")):
            try:
                if (night := _NIGHT.validate_json(path.read_bytes())).format_version > FORMAT_VERSION:
                    raise ValueError
                found.append(night)
            except (OSError, ValueError):
                self.unreadable.append(path.name)
        return found

    def writing(self) -> FileLock:
        return FileLock(self._folder / ".writing.lock")

    def has(self, started: str) -> bool:
        return self._file(started).exists()

    def add(self, night: Night) -> None:
        files.write_json(self._file(night.started), dataclasses.asdict(night))

    def prune(self, keep: int, spared: set[str]) -> None:
        """Only launches that the history itself placed are ever removed."""
        placed = [
            path.parent
            for path in self.launches.glob(f"*/{files.OUTPUT_MARKER}")
            if _STAMPED.fullmatch(path.parent.name) and not path.parent.is_symlink()
        ]
        for folder in sorted(placed, key=lambda path: path.name)[:-keep]:
            if folder.name not in {Path(name).name for name in spared} and not output.in_use(folder):
                shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def alone(self, goes_on: Callable[[Path], bool]) -> Iterator[Callable[[Path], None]]:
        """Refuses while another night is under way, and yields a function to name this night's folder with.

        A detached night holds no lock, so `goes_on` is asked about the last one's folder.
        """
        lock, current = FileLock(self._folder / ".night.lock", blocking=False), self._folder / "current.json"
        last = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(Timeout):
                lock.acquire()
        except OSError as error:
            raise UsageError(f"history_dir={self._folder.parent} cannot be written: {error.strerror}.") from None
        try:
            with contextlib.suppress(OSError, ValueError, KeyError):
                last = Path(files.read_json(current)["folder"])
            if not lock.is_locked or (last and goes_on(last)):
                raise UsageError(
                    f"The night before is still under way, so this one was not started. See: status {last}"
                )
            yield lambda folder: files.write_json(
                current, {"format_version": FORMAT_VERSION, "folder": str(folder.resolve())}
            )
        finally:
            lock.release()
