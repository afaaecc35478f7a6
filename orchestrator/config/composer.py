"""What a command that makes pairs of its own needs of Hydra, which it may not import."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.catalog import Catalog
from orchestrator.config.overrides import format_override, parse_overrides
from orchestrator.config.request import build_request
from orchestrator.config.schema import Point


class HydraComposer:
    def __init__(self) -> None:
        self._built_in = Catalog()

    def point(self, overrides: Sequence[str], config_dir: Path | None = None) -> Point:
        catalog = Catalog(config_dir) if config_dir else self._built_in
        return build_request(parse_overrides(overrides, multirun=False), catalog).points[0]

    def model_configs(self) -> dict[str, Any]:
        return {
            name: self._built_in.preset("model", name).get("config") for name in self._built_in.descriptions("model")
        }

    def values(self, overrides: Sequence[str]) -> dict[str, Any]:
        return {found.key: next(iter(found.values), None) for found in parse_overrides(overrides, multirun=False)}

    def override(self, key: str, value: Any) -> str:
        return format_override(key, value)
