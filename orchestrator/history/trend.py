"""Sets one night beside those before it."""

import statistics
from datetime import datetime
from typing import Any

from orchestrator.checks.verdict import Check
from orchestrator.config.schema import History
from orchestrator.record.night import Night, PairNight, Trend

_USUAL_OF = 5  # nights
_RED = {"fail": ("new failure", "still failing"), "error": ("new error", "still in error")}


def what_changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def show(value: Any) -> str:
        return "not set" if value is None else str(value)

    return [
        f"{key}: {show(before.get(key))} -> {show(now.get(key))}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def past_of(name: str, only_pair: bool, earlier: list[Night]) -> list[tuple[Night, PairNight]]:
    """A launch's only pair is named after what differs, and so may change its name."""
    found = (
        (night, next(iter(night.pairs.values())) if only_pair and len(night.pairs) == 1 else night.pairs.get(name))
        for night in earlier
    )
    return [(night, pair) for night, pair in found if pair]


def _change(state: str, before: str | None) -> str | None:
    if state in _RED:
        return _RED[state][state == before]
    if state == before or (before is None and state != "known failure"):
        return None
    if state == "pass":
        return "runs again" if before == "skipped" else "mended"
    return "now skipped" if state == "skipped" else "now a known failure" if before else None


def find_trend(tonight: Night, pair: PairNight, past: list[tuple[Night, PairNight]]) -> Trend:
    before = past[-1][1].state if past else None
    since = tonight.started
    for night, then in reversed(past):
        if then.state != pair.state:
            break
        since = night.started
    good = [(night, then) for night, then in past if then.state == "pass"][-1:]
    change = _change(pair.state, before)
    changed = []
    for night, then in (good if pair.state in _RED and good else past[-1:]) if change else ():
        changed = what_changed(night.code, tonight.code)
        if then.facts and pair.facts:  # a pair that was refused has none
            changed += what_changed(then.facts, pair.facts)
        if then.hardware and pair.hardware:
            changed += what_changed({"hardware": then.hardware}, {"hardware": pair.hardware})
    return Trend(change, before, since, good[0][0].started if good else None, changed)


def check_costs(costs: dict[str, float], past: list[tuple[Night, PairNight]], settings: History) -> list[Check]:
    """Against the median of the last nights that were within the limits, so that a slow night sets no new normal."""
    usual_nights, checks = [then.costs for _, then in past if then.costs and not then.over_limit][-_USUAL_OF:], []
    for name, fact, limit in (
        ("step_time", "step_seconds", settings.max_slowdown),
        ("peak_memory", "peak_memory_bytes", settings.max_memory_growth),
    ):
        if limit and not usual_nights:
            checks.append(Check(name, "not_checked", "there is no earlier night to set it beside"))
        elif limit:
            ratio, side = max(
                (costs[key] / max(1e-9, statistics.median(night[key] for night in usual_nights)), key.partition(".")[0])
                for key in costs
                if key.endswith(fact)
            )
            summary = (
                f"the {side}'s {name.replace('_', ' ')} is {ratio:.2f} times the usual, and the limit is {limit:g}"
            )
            checks.append(Check(name, "pass" if ratio <= limit else "fail", summary, {"ratio": ratio}))
    return checks


def missed_between(earlier: str, later: str, every_hours: float) -> int:
    hours = (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds() / 3600
    return max(0, round(hours / every_hours) - 1)
