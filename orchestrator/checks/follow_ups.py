"""Which follow-up a pair needs next. Each control is asked in turn, and answers from the trials so far."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.checks.finding import Check, Trial
from orchestrator.checks.verdict import rules_out
from orchestrator.plan.follow_ups import MOST_FOLLOW_UPS, MOST_REWINDS, possible_controls
from orchestrator.plan.spec import Pair, Wish
from orchestrator.record.spec import Retake

_SHORT = 20  # steps. The twin of a longer run would drift too, so it begins with rewinds
_SAME_ERROR = 1.5  # the factor within which an error has come back, and is no new draw of chance


@dataclass(frozen=True, kw_only=True)
class Means:
    """What the pair's runs allow."""

    steps: int
    low_precision: bool
    optimizer_rounds: bool
    may_rewind: bool  # a script that goes back to a checkpoint numbers its steps otherwise than the other side
    affordable_states: int  # how many copies of the baseline's state may be stored for sharpness alone
    most_states: int  # and how many the disk can take for the steps that are in doubt


def every_step(means: Means) -> Retake | None:
    """The retake of every step, if there is room for it."""
    fits = means.may_rewind and means.steps - 1 <= means.affordable_states
    return Retake(list(range(2, means.steps + 1)), means.optimizer_rounds) if fits else None


def _retake(means: Means, doubted: list[int], before: Sequence[int] = ()) -> Retake:
    """The steps that are in doubt come first, and others are spread evenly over the run."""
    if retake := every_step(means):
        return retake
    needed = [step for step in dict.fromkeys([*before, *doubted]) if 1 < step <= means.steps][: means.most_states]
    spare = 0 if before else max(0, means.affordable_states - len(needed))
    spread = (1 + math.ceil(number * (means.steps - 1) / (spare + 1)) for number in range(1, spare + 1))
    return Retake(sorted({*needed, *spread}), means.optimizer_rounds)


def _unsettled(line: list[Trial], before: tuple[float, float]) -> list[Check]:
    """The failures that chance could explain, that come before this place, and that no later trial has ruled out."""
    if not any(trial.failures and trial.failures[0].order < before for trial in line):
        return []
    return [
        failure
        for number, trial in enumerate(line)
        for failure in trial.failures
        if failure.may_be_chance and not any(rules_out(later, trial, failure) for later in line[number + 1 :])
    ]


def _has_come_back(line: list[Trial]) -> bool:
    """Whether the latest failure is an earlier one again, although the weights of its step were moved."""
    latest = line[-1]
    if not (latest.failures and latest.retake and latest.failures[0].place[1] in latest.retake.nudged):
        return False
    again = latest.failures[0]
    errors = [one.error for trial in line[:-1] for one in trial.failures if one.place[:2] == again.place[:2]]
    return any(not (error and again.error) or 1 / _SAME_ERROR < again.error / error < _SAME_ERROR for error in errors)


def _rewind(trials: Sequence[Trial], under: tuple[str, ...], means: Means, *, for_sharpness: bool) -> Wish | None:
    """A pair is first taken again as it is. Where chance then strikes again, the weights of that step are moved."""
    line = [trial for trial in trials if tuple(name for name in trial.controls if name != "rewind") == under]
    retaken = [trial.retake for trial in line if trial.retake]
    if not (line and line[-1].was_compared and means.may_rewind) or len(retaken) >= MOST_REWINDS:
        return None
    certain = [one.order for trial in trials for one in trial.failures if one.doubt is None]
    unsettled = _unsettled(line, before=min(certain, default=(math.inf, 1)))
    doubted = [failure.place[1] or means.steps for failure in unsettled]
    if not retaken:
        retake = _retake(means, doubted)
        if unsettled and doubted[0] > 1 and not retake.steps:
            return Wish((*under, "rewind"), refusal="The disk has no room for a copy of the baseline's state.")
        return Wish((*under, "rewind"), retake) if unsettled or (for_sharpness and retake.steps) else None

    if not unsettled or _has_come_back(line):
        return None
    doubted += line[-1].failing_steps
    last, retake = retaken[-1], _retake(means, doubted, before=retaken[-1].steps)
    if retake.steps == last.steps:
        moved = sorted({1, *last.steps} & set(doubted))
        if not moved or all(failure.doubt and failure.doubt.kind == "drift" for failure in unsettled):
            return None
        retake = dataclasses.replace(last, nudged=sorted([*last.nudged, *moved]))
    return Wish((*under, "rewind"), retake)


def next_follow_up(pair: Pair, trials: Sequence[Trial], means: Means) -> Wish | None:
    """None once the verdict is as sure and as sharp as it can be made."""
    asked, possible, settings = trials[0], possible_controls(pair), pair.controls
    tried = {trial.controls: trial for trial in trials}
    if not asked.was_compared or len(trials) > MOST_FOLLOW_UPS or ("replay",) in tried:
        return None

    if asked.check("switch"):
        if ("coverage",) not in tried:
            return Wish(("coverage",))
        if not any(check.verdict == "pass" for check in tried["coverage",].checks):
            return None

    first = next(iter(asked.failures), None)
    if first and "as_many_rows" in first.patterns and "replay" in possible:
        return Wish(("replay",))

    # With dropout off, a follow-up stands in for the pair, and has follow-ups of its own.
    under: tuple[str, ...] = ()
    if any(one.doubt and one.doubt.kind == "draws" for one in asked.failures) and "dropout_off" in possible:
        under = ("dropout_off",)
        if under not in tried:
            return Wish(under)
    plain = tried[under]
    if not plain.was_compared or any(one.doubt and not one.may_be_chance for one in plain.failures):
        return None

    means = dataclasses.replace(means, may_rewind=means.may_rewind and "rewind" in possible)
    twins = [trial for trial in trials if "fp32" in trial.controls]
    wants_a_twin = "precision" in plain.obstacles or (settings.fp32 is True and means.low_precision)
    if wants_a_twin and "fp32" in possible and not twins:
        if (means.steps > _SHORT or settings.rewind is True) and (retake := every_step(means)):
            return Wish((*under, "fp32", "rewind"), retake)
        return Wish((*under, "fp32"))

    always = settings.rewind is True
    if twins and (
        wish := _rewind(trials, (*under, "fp32"), means, for_sharpness=always or "drift" in twins[0].obstacles)
    ):
        return wish
    # Beside a twin, rewinds in low precision gain little unless the runs have parted altogether.
    obstacle = "parted" if twins and twins[0].was_compared else "drift"
    return _rewind(trials, under, means, for_sharpness=obstacle in plain.obstacles or (always and obstacle == "drift"))
