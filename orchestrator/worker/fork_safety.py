"""Whether processes that are forked from this one, one after another, each find it as it is now."""

import contextlib
import fcntl
import os
import stat
from pathlib import Path

_SELF = Path("/proc/self")


def _descriptors() -> dict[int, str]:
    """What each open descriptor refers to."""
    found = {}
    for link in list(Path("/dev/fd").iterdir()):
        with contextlib.suppress(OSError):  # that of the listing itself has been closed
            found[int(link.name)] = str(link.readlink())
    return found


def _is_file_for_reading(descriptor: int) -> bool:
    only_reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return only_reads and stat.S_ISREG(os.fstat(descriptor).st_mode)


def _writes_shared_memory() -> bool:
    """A semaphore does not count, since it holds no data. Every progress bar has one."""
    mappings = (_SELF / "maps").read_bytes().splitlines()
    return any(mapping.split()[1] == b"rw-s" and b"/dev/shm/sem." not in mapping for mapping in mappings)


class ForkSafety:
    """It is made before the script starts, so that it can tell the script's descriptors from twinrun's."""

    def __init__(self) -> None:
        self._twinruns = _descriptors()

    def _scripts_descriptors(self) -> dict[int, str]:
        return dict(_descriptors().items() - self._twinruns.items())

    def obstacle(self) -> str | None:
        if not _SELF.exists():
            return "this system does not show a process's threads"
        if len(list((_SELF / "task").iterdir())) > 1:
            return "the script has started a thread"
        for descriptor, target in self._scripts_descriptors().items():
            if not _is_file_for_reading(descriptor):
                return f"the script keeps {target} open"
        return "the script has memory that it shares with other processes" if _writes_shared_memory() else None

    def read_positions(self) -> dict[int, int]:
        """The place in each file that the script reads. A forked process moves it for its parent too."""
        return {descriptor: os.lseek(descriptor, 0, os.SEEK_CUR) for descriptor in self._scripts_descriptors()}
