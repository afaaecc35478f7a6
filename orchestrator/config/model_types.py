"""The causal architectures of transformers, read from its source without importing it."""

import fnmatch
import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError


@functools.cache
def causal_types(package: Path) -> list[str]:
    """`package` is the `__init__.py` of a transformers."""
    source = (package.parent / "models" / "auto" / "modeling_auto.py").read_text(encoding="utf-8")
    table = source.partition("\nMODEL_FOR_CAUSAL_LM_MAPPING_NAMES = ")[2].partition("\n)")[0]
    return re.findall(r'\(\s*"([^"]+)"', table)


def _is_pattern(value: Any) -> bool:
    return isinstance(value, str) and "*" in value


def _matching(value: Any) -> Iterator[Any]:
    if not _is_pattern(value):
        yield value
        return
    found = importlib.util.find_spec("transformers")
    assert found and found.origin
    if not (names := fnmatch.filter(causal_types(Path(found.origin)), value)):
        raise UsageError(f"model.type={value} matches no causal architecture of the installed transformers.")
    yield from names


def with_model_types(axes: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
    """The axes, with each pattern in `model.type` spelt out. One gives way to a model that is named in another way."""
    values = axes.get("model.type", ())
    if not any(map(_is_pattern, values)):
        return axes
    if axes.keys() & {"model", "model.path"}:
        return {key: found for key, found in axes.items() if key != "model.type"}
    return axes | {"model.type": tuple(dict.fromkeys(name for value in values for name in _matching(value)))}
