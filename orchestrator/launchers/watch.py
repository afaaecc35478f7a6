"""Follows one attempt at a run through the files that it writes."""

import contextlib
import time
from pathlib import Path

from orchestrator.config.schema import LauncherConfig
from orchestrator.record import files
from orchestrator.record.run import Fault

_START_UP = 120.0  # seconds of silence that imports may take, however short the hang timeout is


def step_reached(folder: Path) -> int:
    try:
        return int((folder / files.PROGRESS).read_text())
    except (OSError, ValueError):
        return 0


class Watch:
    def __init__(self, folder: Path, limits: LauncherConfig) -> None:
        self._folder, self._limits = folder, limits
        self._began = self._stirred = time.monotonic()
        self._signs_of_life: list[int] = []
        self.step = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def look(self) -> None:
        """A new micro-batch or a new line in a log is progress."""
        signs = []
        for path in (self._folder / files.PROGRESS, *(self._folder / files.LOGS).glob("*")):
            with contextlib.suppress(OSError):
                signs.append(path.stat().st_mtime_ns)
        if signs != self._signs_of_life:
            self._signs_of_life, self._stirred = signs, time.monotonic()
            self.step = step_reached(self._folder) or self.step

    def overdue(self) -> Fault | None:
        limits = self._limits
        where = f"in step {self.step}" if self.step else "before its first step"
        if self.seconds > limits.timeout:
            return Fault("timeout", f"stopped {where}, after launcher.timeout={limits.timeout:g} s", files.LOGS)
        if time.monotonic() - self._stirred > max(limits.hang_timeout, 0 if self.step else _START_UP):
            return Fault("hang", f"no progress {where} for launcher.hang_timeout={limits.hang_timeout:g} s", files.LOGS)
        return None
