"""Counts the shared libraries that a rank loads among the files that it read. The loader's own reads raise no event.

Each library is looked at with `os.stat`, which `opened_files.py` notes as it would for the script.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.worker.opened_files import GENERATED
from orchestrator.worker.patches import around

_LOADERS_INDEX = "/etc/ld.so.cache"
_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    """The start of an entry in the loader's list, as `link.h` has it."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def _mapped_files() -> set[str]:
    """The libraries by their real paths. One that has been replaced since has ` (deleted)` after its name."""
    mappings = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines())
    return {os.fsdecode(fields[5]) for fields in mappings if b"x" in fields[1] and b"".join(fields[5:])[:1] == b"/"}


def _names_as_found() -> set[str]:
    """The libraries as the loader found them, which is often through a link that may come to lead elsewhere."""
    # Not by `dl_iterate_phdr`, whose callback would wait for Python's lock while it holds the loader's.
    names, first = set(), ctypes.c_void_p()
    ctypes.pythonapi.dlinfo(ctypes.c_void_p(ctypes.pythonapi._handle), _RTLD_DI_LINKMAP, ctypes.byref(first))
    address = first.value
    while address:
        entry = _LinkMap.from_address(address)
        names.add(os.fsdecode(entry.name or b""))
        address = entry.next
    return {name for name in names if os.sep in name}


class NativeLibraries:
    def __init__(self) -> None:
        self._search_path = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
        self._seen: set[str] = set()
        self._changed_at: dict[str, int | None] = {}  # of each library, in nanoseconds; None if it has gone

    def _look_for(self, name: str) -> None:
        """Also wherever another library of this name would be found first."""
        if name not in self._seen:
            self._seen.add(name)
            on_the_way = [str(Path(folder, Path(name).name)) for folder in self._search_path]
            for path in (_LOADERS_INDEX, *on_the_way, *([name] if os.sep in name else [])):
                with contextlib.suppress(OSError, ValueError):
                    os.stat(path)  # noqa: PTH116

    def look(self) -> None:
        """Notes all that is loaded now, with its dependencies."""
        if sys.platform != "linux":
            return
        for name in _names_as_found():
            self._look_for(name)
        for path in _mapped_files():
            if path.endswith(" (deleted)"):
                if ".so" in Path(path).name:  # the others are memory for generated code
                    self._changed_at[path] = None
            else:
                with contextlib.suppress(OSError):
                    self._changed_at[path] = os.stat(path).st_ctime_ns  # noqa: PTH116

    def watch(self) -> None:
        """A library that ctypes loads may be missing, be unloaded again, or be named from another working folder."""

        def load(original: Callable[..., None], library: Any, name: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(name, str | bytes | os.PathLike):
                self._look_for(os.fsdecode(name))
            original(library, name, *args, **kwargs)
            if name:
                self.look()

        around("ctypes", "CDLL.__init__", load)

    def any_changed_since(self, time_ns: int) -> bool:
        """Whether the code in memory may be other than that in its file, whose state the run's list holds."""
        self.look()
        changes = (at for path, at in self._changed_at.items() if not GENERATED.search(path))
        return any(at is None or at >= time_ns for at in changes)
