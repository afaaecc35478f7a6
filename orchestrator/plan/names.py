"""What pairs and their runs are called."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from orchestrator.config import trees
from orchestrator.plan.differences import Differences

_MOST_KEYS = 4


def axis_name(key: str) -> str:
    """A key without the parts that tell nothing."""
    return re.sub(r"^(candidate\.|case$)|\b(parallelism|train|overrides|config)\.", "", key)


def axis_value(key: str, value: Any) -> str:
    """A value as a pair's name shows it."""
    value = trees.hide_secret(key, value)
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, str):
        return Path(value).name if key.lower().endswith("path") else value
    return str(value).lower()


def label(settings: dict[str, Any]) -> str:
    """`cp=2,precision=bf16`."""
    return ",".join(f"{axis_name(key)}={axis_value(key, value)}".removeprefix("=") for key, value in settings.items())


def candidate_label(differing: Differences) -> str:
    """The label of the first keys that differ, without those that only follow from another."""
    shown = list(differing)
    if {"parallelism.cp", "parallelism.dp_shard"} & differing.keys():
        shown = [key for key in shown if key != "fsdp.version"]
    shown = [key for key in shown if not key.startswith("accelerate_config.")] or shown
    more = ",..." if len(shown) > _MOST_KEYS else ""
    return label({key: differing[key][1] for key in shown[:_MOST_KEYS]}) + more


class Names:
    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        self._used[name.lower()] += 1  # some file systems ignore case
        return name if self._used[name.lower()] == 1 else self.unique(f"{name}-{self._used[name.lower()]}")
