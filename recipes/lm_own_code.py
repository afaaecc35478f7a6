"""Imports the classes that a model brings in its own folder."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

_PACKAGE = "own_model_code"


def own_class(settings: dict[str, Any], role: str) -> Any:
    """The class that `auto_map` names for this role; None if it names none, or the folder's code is not trusted.

    It is imported in place. transformers would first copy it into its cache, where the ranks would race each other.
    """
    model = settings["model"]
    if not (model.get("code") and role in model["config"]["auto_map"]):
        return None
    sys.modules.setdefault(_PACKAGE, types.ModuleType(_PACKAGE)).__path__ = [model["code"]]
    module, name = model["config"]["auto_map"][role].split(".")
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), name)
    finally:
        sys.dont_write_bytecode = before


def trusts_tokenizer(settings: dict[str, Any]) -> bool:
    """Whether the folder's code is trusted, and its tokenizer is a part of that code."""
    folder = settings["model"].get("code")
    return bool(folder) and any(
        b'"auto_map"' in path.read_bytes() for path in Path(folder).glob("tokenizer_config.json")
    )
