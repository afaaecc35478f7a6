"""The tensors in a file of `torch.save`, whatever else it holds.

Its pickle names classes and functions. None is imported: each becomes a stand-in that only keeps its arguments.
"""

import functools
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
}
_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_MODULE_FIELDS = ("_modules", "_parameters", "_buffers")  # which a state dict's names leave out


class _StandIn:
    origin = ""
    arguments: tuple[Any, ...]
    state: Any
    content: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "_StandIn":
        made = super().__new__(cls)
        made.arguments, made.state, made.content = arguments, None, {}
        return made

    def __call__(self, *arguments: Any) -> "_StandIn":
        return _StandIn(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.content[key] = value

    def append(self, value: Any) -> None:
        self.content[len(self.content)] = value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("StandIn", (_StandIn,), {"origin": name})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def unpickled(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()


def _parts(value: Any) -> dict[Any, Any]:
    """What a value holds, by name. A part that adds nothing to its tensors' names has None or a tuple."""
    if isinstance(value, _StandIn):
        arguments = value.arguments[:1] if value.origin in _WRAPPERS else value.arguments
        return {(place,): argument for place, argument in enumerate(arguments)} | {None: value.state} | value.content
    if isinstance(value, dict):
        return {(key,) if key in _MODULE_FIELDS else key: part for key, part in value.items()}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _without_attributes(value: Any) -> Any:
    """A tensor with attributes, as in FSDP1's state dict, or of a subclass, is pickled inside another call."""
    if isinstance(value, _StandIn) and value.origin == "_rebuild_from_type_v2":
        rebuild, _, arguments, _ = value.arguments
        if rebuild.origin == "_rebuild_tensor_v2":
            return rebuild(*arguments)
    return value


def _layouts(value: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each tensor's name, with its storage, offset, shape and strides."""
    if isinstance(value, _StandIn) and value.origin == "_rebuild_tensor_v2":
        yield ".".join(path), value.arguments[:4]
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    for key, part in _parts(value).items():
        if isinstance(part, _StandIn | dict | list | tuple):
            named = (*path, str(key)) if isinstance(key, str | int) else path
            yield from _layouts(_without_attributes(part), named, seen)


def _pickle_in(archive: zipfile.ZipFile) -> str | None:
    return next((name for name in archive.namelist() if name.count("/") == 1 and name.endswith("/data.pkl")), None)


def is_torch_archive(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _pickle_in(archive) is not None


def read_torch_archive(path: Path | IO[bytes]) -> Iterator[tuple[str, torch.Tensor]]:
    """Its floating-point tensors, of which one at a time is in memory."""
    with zipfile.ZipFile(path) as archive:
        index = _pickle_in(archive) or ""

        @functools.lru_cache(maxsize=1)
        def storage(key: str, dtype: torch.dtype) -> torch.Tensor:
            return torch.frombuffer(bytearray(archive.read(f"{index.partition('/')[0]}/data/{key}")), dtype=dtype)

        with archive.open(index) as file:
            content = unpickled(file)
        for name, ((_, kind, key, *_), offset, shape, strides) in _layouts(_without_attributes(content), (), set()):
            if (dtype := _STORAGES.get(kind.origin)) and all(shape):
                yield name, storage(key, dtype).as_strided(shape, strides, offset)
