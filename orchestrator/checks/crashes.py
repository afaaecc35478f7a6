"""The verdict of a pair in which a run failed. The steps that it had finished still count, but never as a pass."""

import dataclasses

from orchestrator.checks.case import Case
from orchestrator.checks.proof import check_feature
from orchestrator.checks.verdict import Divergence, Judgement
from orchestrator.record.run import Fault, Run
from orchestrator.wording import plural

_FAULTS = {
    "python_error": "crashed",
    "out_of_memory": "ran out of memory",
    "dead_rank": "lost a rank",
    "timeout": "timed out",
    "hang": "hung",
    "port_taken": "found its port taken",
    "disk_full": "could not write to disk",
    "not_started": "could not start",
    "preempted": "was interrupted",
    "cancelled": "was stopped",
    "stopped_early": "was stopped",
    "rejected": "was rejected",
    "changed": "was not started",
    "job_failed": "was not started",
    "no_checkpoint": "left no checkpoint to resume from",
    "unreadable": "cannot be compared",
    "bad_record": "left an unusable record",
}


def _what_happened(role: str, fault: Fault) -> str:
    return f"{role} {_FAULTS[fault.kind]}: {fault.message.rstrip('.')}"


def nothing_to_compare(roles: dict[str, Run]) -> Judgement | None:
    """The error of the first run that has no step to show, if there is one."""
    baseline = roles["baseline"]
    if not (baseline.fault or baseline.steps):  # so the others may not have been started
        proof = check_feature(baseline, baseline)
        return Judgement("error", f"{proof.summary[0].upper()}{proof.summary[1:]}.", (proof,))
    failed = [(role, run.fault) for role, run in roles.items() if run.fault]
    if all(roles[role].observed for role, _ in failed):
        return None
    return Judgement("error", f"The {_what_happened(*failed[0])}.")


def _is_in_doubt(judgement: Judgement, case: Case) -> bool:
    """Whether a failure needs a follow-up, or lies in an update that the script had yet to finish."""
    unfinished = Divergence(min(case.baseline.steps, case.candidate.steps), "update").order
    first, cut_short = judgement.first_divergence, case.baseline.steps != case.candidate.steps
    return bool(judgement.chance or (cut_short and first and first.order >= unfinished))


def with_crash(judgement: Judgement, case: Case, roles: dict[str, Run]) -> Judgement:
    """The judgement of the finished steps, with the crash that came after them. It gets no follow-up."""
    crashes = [_what_happened(role, run.fault) for role, run in roles.items() if run.fault]
    if not crashes:
        return judgement
    if judgement.verdict == "fail" and not _is_in_doubt(judgement, case):
        diagnosis = (*judgement.diagnosis, f"besides, the {crashes[0]}")
        return dataclasses.replace(judgement, diagnosis=diagnosis, obstacles=frozenset())
    steps = plural(min(case.baseline.steps, case.candidate.steps), "step")
    found = judgement.reason[0].lower() + judgement.reason[1:]
    reason = f"The {crashes[0]}. In the {steps} that both sides finished, {found}"
    return Judgement("error", reason, judgement.checks, notes=judgement.notes, maps=judgement.maps)
