"""Steps that a log shows more than once: a line from each rank, or a restart from a checkpoint."""

import contextlib
import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs.loss_log import Series, rounded_like, to_loss
from orchestrator.wording import plural

_MOST_LAG = 3  # steps by which one rank's lines may trail another's


def _lines_per_step(steps: Sequence[int]) -> int:
    """How many ranks print, going by the first step."""
    seen: set[int] = set()
    count = 0
    for previous, step in itertools.pairwise([steps[0], *steps]):
        seen.add(step)
        if len(seen) > _MOST_LAG:
            break
        count += step == steps[0] and (previous == step or len(steps) > 2 * _MOST_LAG)
    return count


def _disputed(steps: Sequence[int], texts: Sequence[str]) -> dict[int, list[str]]:
    """All that was logged for each step whose lines differ."""
    last = dict(zip(steps, texts, strict=True))
    if len(last) == len(steps):
        return {}
    disputed: dict[int, list[str]] = {step: [] for step, text in zip(steps, texts, strict=True) if last[step] != text}
    for step, text in zip(steps, texts, strict=True):
        if step in disputed:
            disputed[step].append(text)
    return disputed


def _last_values(path: Path, steps: Sequence[int], texts: Sequence[str]) -> dict[int, float]:
    with contextlib.suppress(ValueError):  # all at once is several times faster
        return dict(zip(steps, map(float, texts), strict=True))
    return {step: to_loss(path, step, text) for step, text in zip(steps, texts, strict=True)}


def _refuse_second_run(path: Path, step: int, texts: list[str], ranks: int) -> None:
    if set(texts[:ranks]) != set(texts[-ranks:]):
        raise UsageError(
            f"{path} starts again at step {step}, with {texts[-1]} in place of {texts[0]}. It seems to hold several "
            "runs, or several ranks one after another. Keep one of them, or pick its lines with --pattern."
        )


def settle(
    path: Path, steps: Sequence[int], texts: Sequence[str], *, redrawn: bool = False
) -> tuple[Series, tuple[str, ...]]:
    """One value for each step, with notes on the choice. The last attempt counts, as the mean over its ranks."""
    values = _last_values(path, steps, texts)
    disputed = {} if redrawn else _disputed(steps, texts)
    ranks = _lines_per_step(steps) if disputed else 1
    averaged, replaced = [], []
    for step, logged in disputed.items():
        if step == steps[0]:
            _refuse_second_run(path, step, logged, ranks)
        if len(set(logged[-ranks:])) > 1:
            values[step] = statistics.mean(map(float, logged[-ranks:]))
            averaged.append(step)
        else:
            replaced.append(step)
    notes = []
    if averaged:
        notes.append(f"{plural(len(averaged), 'step')} had {ranks} lines with different losses, whose mean was taken")
    if replaced:
        count = plural(len(replaced), "step")
        notes.append(f"a restart at step {min(replaced)} gave other losses for {count}, and the later ones were taken")
    return rounded_like(values, texts), tuple(notes)


def settle_norms(path: Path, steps: Sequence[int], texts: Sequence[str | None]) -> Series | None:
    """The gradient norms, on those lines that have one."""
    if not any(texts):
        return None
    return settle(path, list(itertools.compress(steps, texts)), list(filter(None, texts)))[0]
