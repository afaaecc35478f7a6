"""What a history keeps of one launch."""

from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class PairNight:
    state: str  # its verdict, or `known failure`
    reason: str
    costs: dict[str, float]  # `SIDE.step_seconds` and `SIDE.peak_memory_bytes`
    facts: dict[str, Any]  # its config
    hardware: str
    over_limit: bool = False


@dataclass(frozen=True, kw_only=True)
class Night:
    started: str
    folder: str
    verdict: str
    code: dict[str, str]
    pairs: dict[str, PairNight]
    format_version: int = FORMAT_VERSION
