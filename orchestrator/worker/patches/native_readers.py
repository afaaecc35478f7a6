"""Follows the libraries that open files in compiled code, where no audit hook sees it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches.imports import when_imported

Note = Callable[[Any], None]

# Each module's readers, with the place of the path among their arguments. torch.load and numpy use Python's `open`.
_READERS = {
    "cv2": {"imread": 0},
    "h5py": {"File.__init__": 1},
    "pyarrow": {"OSFile": 0, "memory_map": 0, "input_stream": 0, "ipc.open_file": 0, "ipc.open_stream": 0},
    "pyarrow.csv": {"read_csv": 0, "open_csv": 0},
    "pyarrow.dataset": {"dataset": 0},
    "pyarrow.feather": {"read_table": 0, "read_feather": 0},
    "pyarrow.json": {"read_json": 0},
    "pyarrow.parquet": {"read_table": 0, "ParquetFile.__init__": 1},
    "safetensors": {"safe_open": 0},
    "sentencepiece": {"SentencePieceProcessor.LoadFromFile": 1},
    "soundfile": {"SoundFile.__init__": 1},
    "tokenizers": {"Tokenizer.from_file": 0},
    "torch": {"from_file": 0, "UntypedStorage.from_file": 0},
    "torchvision.io.image": {"read_file": 0},
}
_WRITERS = {"torch": {"save": 1}, "safetensors.torch": {"save_file": 1}}
_PATH_NAMES = ("f", "file", "filename", "input_file", "name", "path", "source")
# These have too many ways of reading to follow.
_UNFOLLOWED = ("duckdb", "lmdb", "netCDF4", "nvidia.dali", "polars", "tensorstore")


def _rebind(name: str, original: Any, replacement: Any) -> None:
    """Reaches the modules that a fork server imported before the reader was wrapped."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)


def _standing_for(original: type, construct: Callable[..., Any]) -> type:
    """A class that is called through `construct`, for a compiled one that cannot be changed."""
    members = {
        "__call__": lambda _, *args, **kwargs: construct(*args, **kwargs),
        "__instancecheck__": lambda _, instance: isinstance(instance, original),
    }
    return type("StandsFor", (type,), members)(original.__name__, (), {})


def _wrap(module: str, attribute: str, place: int, note: Note) -> None:
    *owners, name = attribute.split(".")
    try:
        owner = functools.reduce(getattr, owners, sys.modules[module])
        original = getattr(owner, name)
    except AttributeError:
        return  # nor can a script call it in this version

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for given in (*args[place : place + 1], *(kwargs[key] for key in _PATH_NAMES if key in kwargs)):
            note(given)
        return original(*args, **kwargs)

    if isinstance(owner, type):
        takes_self = place > 0
        setattr(owner, name, wrapper if takes_self else staticmethod(wrapper))
    elif isinstance(original, type):
        _rebind(name, original, _standing_for(original, wrapper))
    else:
        _rebind(name, original, wrapper)


def _wrap_all(module: str, places: dict[str, int], note: Note, doubt: Callable[[], None]) -> None:
    try:
        for attribute, place in places.items():
            _wrap(module, attribute, place, note)
    except TypeError:  # a method of a compiled class that cannot be changed
        doubt()


def _doubt_fresh_processes(doubt: Callable[[], None]) -> None:
    """A worker that is spawned, and not forked, starts without the hook."""
    spawn: Any = sys.modules["multiprocessing.spawn"]
    original = spawn.get_preparation_data

    def prepare(name: str) -> Any:
        doubt()
        return original(name)

    spawn.get_preparation_data = prepare


def follow(read: Note, written: Note, doubt: Callable[[], None]) -> None:
    """From now on, reports the paths that these libraries are given, and calls `doubt` where that is not enough."""
    for table, note in ((_READERS, read), (_WRITERS, written)):
        for module, places in table.items():
            when_imported(module, functools.partial(_wrap_all, module, places, note, doubt))
    for module in _UNFOLLOWED:
        when_imported(module, doubt)
    when_imported("multiprocessing.spawn", functools.partial(_doubt_fresh_processes, doubt))
