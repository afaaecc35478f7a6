"""The check on the rest of the learning rate's schedule, in scripts that twinrun stopped before their end."""

import math

from orchestrator.checks.case import Case
from orchestrator.checks.evidence import Evidence
from orchestrator.checks.finding import Check, Divergence
from orchestrator.checks.tensors import failure

_RTOL = 1e-6  # of the highest rate


def check_schedule(case: Case, evidence: Evidence) -> Check | None:
    ranks, stop = [run.first_rank for run in case.sides.values()], case.baseline.steps
    if not all(rank.stopped for rank in ranks):
        return None
    ours, theirs = (rank.schedule for rank in ranks)
    if not (ours and theirs and ours.each_step == theirs.each_step):
        rates = evidence.comparison.rates[0].nan_to_num(0.0).amax(1)
        if not (ours or theirs) and (rates == rates[0]).all():
            return None
        why = f"the rates after step {stop} are not known, since the sides do not both step a scheduler of torch's"
        return Check("schedule", "not_checked", why)

    slack = _RTOL * max(highest for _, highest in ours.rates)
    for ahead, expected, found in zip(ours.ahead, ours.rates, theirs.rates, strict=False):
        for our_rate, their_rate in zip(reversed(expected), reversed(found), strict=True):
            if not math.isclose(our_rate, their_rate, abs_tol=slack):
                step = stop + 1 + (ahead if ours.each_step else 0)
                when = f"at step {step}" if ours.each_step else f"after {ahead} more of the scheduler's own steps"
                finding = (
                    f"the learning rate would be {their_rate:.6g} against the baseline's {our_rate:.6g} {when}, by "
                    f"the schedules that the scripts had when they were stopped after step {stop}"
                )
                return failure("schedule", Divergence(step, "update"), [finding])
    ahead = min(ours.ahead[-1], theirs.ahead[-1])
    until = f"up to step {stop + 1 + ahead:,}" if ours.each_step else f"for {ahead:,} more of the scheduler's own steps"
    return Check("schedule", "pass", f"the learning rates would stay the same {until}")
