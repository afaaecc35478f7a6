"""What a history keeps of one launch."""

from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Trend:
    change: str | None  # `new failure`, `still failing`, `mended`, and so on
    before: str | None  # its state the last time that it ran
    since: str  # the first of the nights in a row with this state
    last_good: str | None
    changed: list[str]  # for a red pair since its last good night; for another since the last night
    bisect: list[str] = field(default_factory=list)  # for a failure, the commands that search those changes
