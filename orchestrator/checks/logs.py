"""Judges two loss logs, at the steps that both have."""

import dataclasses
import itertools
import math

import torch

from orchestrator.checks.series import as_tensor, check_series
from orchestrator.checks.verdict import Check, Judgement
from orchestrator.config.schema import Checks
from orchestrator.logs.loss_log import Log

_WEAK = "losses alone are weak evidence"
_RTOL = 1e-5  # a log does not say in what precision its run computed


def _ends_early(log: Log, other: Log) -> bool:
    """A sparse log may stop short of the other's last step by less than its own interval."""
    steps = sorted(log.losses)
    interval = min((later - earlier for earlier, later in itertools.pairwise(steps[-3:])), default=1)
    return max(other.losses) - steps[-1] >= interval


def _rounding(log: Log, losses: list[float]) -> torch.Tensor:
    """How far each logged loss may be from the true one."""
    sizes = as_tensor(losses).abs()
    if log.decimals is None or log.digits is None:
        return torch.zeros_like(sizes)
    by_digits = 10.0 ** (sizes.log10().floor() + 1 - log.digits)
    return by_digits.nan_to_num(0.0, posinf=0.0).clamp(min=10.0**-log.decimals) / 2


def _loss_check(ours: Log, theirs: Log, steps: list[int], settings: Checks) -> Check:
    series = list(map(ours.losses.__getitem__, steps)), list(map(theirs.losses.__getitem__, steps))
    rounding = _rounding(ours, series[0]) + _rounding(theirs, series[1])
    rtol = _RTOL if settings.loss.rtol is None else settings.loss.rtol
    return check_series("loss", *series, rtol=rtol, atol=settings.loss.atol or 0.0, steps=steps, rounding=rounding)


def judge_logs(ours: Log, theirs: Log, settings: Checks, required: list[str]) -> Judgement:
    """`required` holds the checks that the user asked for by name, which no log can give."""
    steps = sorted(filter(theirs.losses.__contains__, ours.losses))
    spans = [f"steps {min(log.losses)} to {max(log.losses)}" for log in (ours, theirs)]
    notes = tuple(
        f"{log.path}: {log.format}, {log.column!r}, {span}" for log, span in zip((ours, theirs), spans, strict=True)
    )
    if not steps:
        return Judgement("error", f"The logs have no step in common: {spans[0]} against {spans[1]}.", notes=notes)
    compared = f"steps {steps[0]} to {steps[-1]}" + (
        "" if len(steps) > steps[-1] - steps[0] else f" ({len(steps):,} of them)"
    )
    loss = _loss_check(ours, theirs, steps, settings)
    loss = dataclasses.replace(
        loss, details=loss.details | {"first_step": steps[0], "last_step": steps[-1], "steps": len(steps)}
    )
    checks = (loss, Check("gradients", "not_checked", "a loss log holds none"))
    found = Judgement("pass", f"The losses agree on {compared}, but {_WEAK}.", checks, notes=notes)
    if loss.divergence:
        reason = f"Of {compared}, the logs first differ at {loss.summary}."
        return dataclasses.replace(
            found, verdict="fail", reason=reason, first_divergence=loss.divergence, diagnosis=loss.findings
        )
    problems = [loss.summary] if loss.verdict != "pass" else []
    for log, other in ((ours, theirs), (theirs, ours)):
        if _ends_early(log, other):
            problems.append(f"{log.path} ends at step {max(log.losses)}, and the other log at {max(other.losses)}")
        if not all(map(math.isfinite, log.losses.values())):
            broken = next(step for step, value in log.losses.items() if not math.isfinite(value))
            problems.append(f"{log.path} is NaN or infinite at step {broken}")
    problems += [f"the required check '{name}' cannot be made from losses" for name in required if name != "loss"]
    return dataclasses.replace(found, verdict="error", reason=f"No verdict: {problems[0]}.") if problems else found
