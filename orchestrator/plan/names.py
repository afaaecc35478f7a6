"""What pairs and their runs are called."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from orchestrator.config import trees
from orchestrator.plan.differences import Differences
from orchestrator.secrets import HIDDEN


def axis_name(key: str) -> str:
    """A key without the parts that tell nothing."""
    return re.sub(r"^(candidate\.|case$)|\b(parallelism|train|overrides|config)\.", "", key)


def axis_value(key: str, value: Any) -> str:
    if trees.is_secret(key):
        return HIDDEN
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, str):
        return Path(value).name if key.lower().endswith("path") else value
    return str(trees.hide_secrets(value, f"{key}.") if isinstance(value, dict) else value).lower()


def label(settings: dict[str, Any]) -> str:
    """`cp=2,precision=bf16`."""
    return ",".join(f"{axis_name(key)}={axis_value(key, value)}".removeprefix("=") for key, value in settings.items())


def candidate_label(differing: Differences) -> str:
    sharded = {"parallelism.cp", "parallelism.dp_shard"} & differing.keys()
    shown = [key for key in differing if not (sharded and key == "fsdp.version")]
    shown = [key for key in shown if not key.startswith("accelerate_config.")] or shown
    return label({key: differing[key][1] for key in shown[:4]}) + (",..." if shown[4:] else "")


class Names:
    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        self._used[name.lower()] += 1  # some file systems ignore case
        return name if self._used[name.lower()] == 1 else self.unique(f"{name}-{self._used[name.lower()]}")
