"""Hands each pair's finished runs to the checks."""

import functools

import torch

from orchestrator.checks.judge import Case, judge
from orchestrator.checks.noise import Sample, measure_noise
from orchestrator.checks.verdict import Judgement
from orchestrator.plan.spec import Pair, Plan
from orchestrator.record.run import BadRecord
from orchestrator.report.result import Outcome, PairResult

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
    "rejected": "was rejected",
    "changed": "was not started",
    "job_failed": "was not started",
    "bad_record": "left an unusable record",
}

torch.testing.assert_close(
    torch.ones(1), torch.ones(1)
)  # its first call imports much of torch, which is best done while ranks start
torch.set_num_threads(1)  # the ranks need the cores, and sums must not depend on how many there are


def judge_plan(plan: Plan, outcomes: dict[str, Outcome]) -> list[PairResult]:
    @functools.lru_cache(maxsize=4)
    def noise(baseline: str, folders: tuple[str, ...]) -> list[Sample]:
        return measure_noise(outcomes[baseline].run, [outcomes[folder].run for folder in folders])

    def judge_pair(pair: Pair) -> Judgement:
        roles = [("baseline", pair.baseline), ("candidate", pair.candidate)]
        for role, planned in [*roles, *((f"noise run {run.name}", run) for run in pair.noise)]:
            if fault := outcomes[planned.folder].run.fault:
                return Judgement("error", f"The {role} {_FAULTS[fault.kind]}: {fault.message.rstrip('.')}.")
        baseline, candidate = (outcomes[planned.folder].run for _, planned in roles)
        try:
            samples = noise(
                pair.baseline.folder, tuple(run.folder for run in pair.noise) if baseline.probed_steps else ()
            )
            return judge(Case(baseline, candidate, samples, pair.level, pair.checks))
        except BadRecord as error:
            return Judgement("error", f"A record cannot be read: {error}.")

    return [
        PairResult(point, judge_pair(point) if isinstance(point, Pair) else Judgement(point.verdict, point.reason))
        for point in plan.points
    ]
