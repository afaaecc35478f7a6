"""Runs a built-in recipe with the fault that the last argument names."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_FAULTS: dict[str, Callable[[Any], None]] = {}


def fault(plant: Callable[[Any], None]) -> None:
    """A fault gets the recipe's Trainer or loop after it was built, and before it trains."""
    _FAULTS[plant.__name__] = plant


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def import_recipe(name: str) -> ModuleType:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "recipes"))
    return importlib.import_module(name)


def train_with_fault(recipe: ModuleType, builder: str) -> None:
    """`builder` names what builds the recipe's Trainer or loop."""
    plant = _FAULTS[sys.argv.pop()]

    def build_and_plant(build: Callable[..., Any], *args: Any) -> Any:
        built = build(*args)
        plant(built)
        return built

    around(recipe, builder, build_and_plant)
    recipe.main()
