"""Which environment variables a fork server's imports may have read. Runs that differ in any other can share it."""

import contextlib
import functools
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# These go through the whole environment, to pass it on or to find the variables that are named after them.
_SCANNERS = ("tqdm", "fsspec", "platform", "subprocess")
_MAPPING = ("os", "collections.abc", "_collections_abc", __name__)


def _reader() -> str:
    """The package that is looking at the environment."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__") in _MAPPING and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _start_up_files() -> list[Path]:
    """The code outside the standard library that ran before this module could watch, such as `sitecustomize`."""
    found = [path for entry in sys.path for path in Path(entry).glob("*.pth")]
    for name, module in list(sys.modules.items()):
        package, source = name.partition(".")[0], getattr(module, "__file__", None)
        if source and package not in (*sys.stdlib_module_names, "orchestrator", "__main__"):
            found.append(Path(source))
    return found


def _compiled_files() -> set[Path]:
    mapped = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return {Path(fields[5]) for fields in mapped if "x" in fields[1] and fields[5:] and fields[5].startswith("/")}


def _holds(path: Path, text: bytes) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(text) >= 0
    except ValueError:  # it is empty
        return False
    except OSError:
        return True


class ImportReads:
    """Python's reads are seen as they happen. Compiled code is taken to read every name that it holds."""

    def __init__(self) -> None:
        self._start_up_files = _start_up_files()
        self._names: set[str] = set()
        self._read_all = sys.platform != "linux"
        self.may_include = functools.cache(self._may_include)

    def _noting(self, method: Any) -> Any:
        def noted(environment: Any, *arguments: Any) -> Any:
            if _reader() not in _SCANNERS:
                self._names.update(map(os.fsdecode, arguments[:1]))
                self._read_all |= not arguments
            return method(environment, *arguments)

        return noted

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        kind = type(os.environ)
        methods = {name: getattr(kind, name) for name in ("__getitem__", "__setitem__", "__delitem__", "__iter__")}
        for name, method in methods.items():
            setattr(kind, name, self._noting(method))
        try:
            yield
        finally:
            for name, method in methods.items():
                setattr(kind, name, method)

    def _may_include(self, name: str) -> bool:
        prefix, text = name.partition("_")[0].lower(), os.fsencode(name)
        if self._read_all or name in self._names:
            return True
        if prefix in sys.modules and prefix not in sys.stdlib_module_names:  # a library may put such a name together
            return True
        if any(_holds(path, text) for path in self._start_up_files):
            return True
        return any(_holds(path, b"\0" + text + b"\0") for path in _compiled_files())
