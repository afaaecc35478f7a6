"""Brings logs onto the same steps: numbers the lines that have no step, and takes means over common windows."""

import bisect
import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence

from orchestrator.logs.loss_log import Log, Series


class Unaligned(Exception):
    """A log's lines cannot be matched with another's. The message says why."""


def usual_interval(steps: Sequence[int]) -> int:
    return statistics.median_low([later - earlier for earlier, later in itertools.pairwise(steps)] or [1])


def shared_steps(series: Sequence[Series]) -> list[int]:
    steps = list(series[0].values)
    for other in series[1:]:
        steps = list(filter(other.values.__contains__, steps))
    return sorted(steps)


def _renumbered(log: Log, steps: list[int]) -> Log:
    if steps == list(log.losses):
        return log
    step_of = dict(zip(log.losses, steps, strict=True))

    def moved(series: Series) -> Series:
        return dataclasses.replace(series, values={step_of[line]: value for line, value in series.values.items()})

    grad_norm, epoch = (series and moved(series) for series in (log.grad_norm, log.epoch))
    return dataclasses.replace(log, loss=moved(log.loss), grad_norm=grad_norm, epoch=epoch)


def _epoch_rounding(log: Log) -> float:
    assert log.epoch
    largest = max(*log.epoch.values.values(), 1e-9)
    by_digits = 10.0 ** (math.floor(math.log10(largest)) + 1 - max(log.epoch.digits, 4))
    return max(10.0 ** -max(log.epoch.decimals, 2), by_digits) / 2 + 1e-9


def _epochs_per_line(log: Log) -> float:
    epochs = log.epochs
    epochs = epochs[len(epochs) > 2 :]  # the first line may be that of step 1
    if len(epochs) < 2:
        return epochs[0] if epochs else math.inf
    return (epochs[-1] - epochs[0]) / (len(epochs) - 1)


def _evenly_spaced(log: Log, epochs_per_step: float, slack: float) -> list[int] | None:
    """The steps at one interval that give the log's epochs, if there are any."""
    epochs = log.epochs
    if epochs_per_step <= 0 or (interval := round(_epochs_per_line(log) / epochs_per_step)) < 1:
        return None
    offset = round(statistics.fmean(epoch / (epochs_per_step * interval) - line for line, epoch in enumerate(epochs)))
    steps = [max(1, (offset + line) * interval) for line in range(len(epochs))]
    fits = all(abs(step * epochs_per_step - epoch) <= slack for step, epoch in zip(steps, epochs, strict=True))
    return steps if fits and len(set(steps)) == len(steps) else None


def _steps_by_epoch(log: Log, ruler: Log) -> list[int] | None:
    epochs, marks, steps = log.epochs, ruler.epochs, list(ruler.losses)
    slack = _epoch_rounding(log) + _epoch_rounding(ruler)
    same_lines = all(abs(epoch - mark) <= slack for epoch, mark in zip(epochs, marks, strict=False))
    if same_lines:
        interval = usual_interval(steps)
        steps += range(steps[-1] + interval, steps[-1] + interval * (len(epochs) + 1), interval)
        return steps[: len(epochs)]
    return _evenly_spaced(log, marks[-1] / max(steps[-1], 1), slack)


def _from_epoch_zero(log: Log) -> Log:
    """The log, with its lines counted from the start of training even if it was resumed later."""
    spacing = _epochs_per_line(log)
    if not 0 < spacing < math.inf or log.epochs[0] <= 1.5 * spacing + _epoch_rounding(log):
        return log
    missing = round(log.epochs[0] / spacing) - 1
    return _renumbered(log, [line + missing for line in log.losses])


def _numbered_like(log: Log, ruler: Log) -> Log:
    if log.epochs and ruler.epochs:
        steps = _steps_by_epoch(log, ruler)
    elif not ruler.has_steps:
        return log
    else:
        steps = list(ruler.losses) if len(ruler.losses) == len(log.losses) else None
    if steps is None:
        raise Unaligned(
            f"{log.path} names no steps, and its {len(log.losses):,} lines cannot be matched with the "
            f"{len(ruler.losses):,} of {ruler.path}. Give a log with steps, such as the run's trainer_state.json"
        )
    return _renumbered(log, steps)


def with_common_steps(logs: Sequence[Log]) -> list[Log]:
    """The logs, where those that name no steps take them from one that does, or from the one with the most lines."""
    if all(log.has_steps for log in logs):
        return list(logs)
    chosen = max(logs, key=lambda log: (log.has_steps, len(log.losses)))
    if not chosen.has_steps:
        finest = min(map(_epochs_per_line, logs))
        dense = [log for log in logs if _epochs_per_line(log) <= 1.25 * finest]
        chosen = max(dense or logs, key=lambda log: len(log.losses))
    ruler = chosen if chosen.has_steps else _from_epoch_zero(chosen)
    others = {id(log): _numbered_like(log, ruler) for log in logs if not log.has_steps and log is not chosen}
    return [ruler if log is chosen else others.get(id(log), log) for log in logs]


def _window_means(log: Log, edges: Sequence[int]) -> dict[int, float] | None:
    """The mean loss between each edge and the next; None if the log does not tell it."""
    steps = sorted(log.losses)
    means = {}
    for start, end in itertools.pairwise(edges):
        inside = steps[bisect.bisect_right(steps, start) : bisect.bisect_right(steps, end)]
        if not log.holds_means and len(inside) < end - start:
            return None
        spans = itertools.pairwise([start, *inside])
        means[end] = sum(log.losses[step] * (step - before) for before, step in spans) / (end - start)
    return means


def as_means(logs: Sequence[Log], steps: list[int]) -> list[Series] | None:
    """Each log's mean loss from one shared step to the next; None if there is nothing to average, or no way to."""
    if not any(log.holds_means for log in logs):
        return None
    own_steps = [sorted(log.losses) for log in logs]
    from_the_start = all(0 < own[0] <= usual_interval(own) or len(own) == 1 for own in own_steps)
    edges = [0, *steps] if from_the_start and steps[0] > 0 else steps
    lines = [bisect.bisect_right(own, edges[-1]) - bisect.bisect_right(own, edges[0]) for own in own_steps]
    if max(lines) == len(edges) - 1:
        return None
    found = []
    for log in logs:
        if not (means := _window_means(log, edges)):
            return None
        found.append(dataclasses.replace(log.loss, values=means))
    return found
