"""Hands each pair's finished runs to the checks."""

import functools
from collections.abc import Callable

from orchestrator.checks.judge import Case, judge
from orchestrator.checks.numeric.noise import Sample, measure_noise
from orchestrator.checks.scripts import resumed_unasked
from orchestrator.checks.verdict import Judgement
from orchestrator.config.schema import Checks, Level
from orchestrator.engine.result import Outcome, PairResult
from orchestrator.plan.spec import Pair, Plan, PlannedRun
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Run, open_run

# A second look at a judged pair, given its baseline and that baseline's noise. Goldens use it.
Review = Callable[[Pair, Judgement, Run, Callable[[], list[Sample]]], Judgement]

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


def _judge_runs(roles: dict[str, Run], level: Level, checks: Checks, noise: Callable[[], list[Sample]]) -> Judgement:
    for role, run in roles.items():
        if run.fault:
            return Judgement("error", f"The {role} {_FAULTS[run.fault.kind]}: {run.fault.message.rstrip('.')}.")
    if reason := resumed_unasked(roles):
        return Judgement("error", reason)
    baseline, candidate = roles["baseline"], roles["candidate"]
    if baseline.steps and not all(run.steps for role, run in roles.items() if role != "candidate"):
        return Judgement("error", "The baseline does not repeat itself: run again, it took no optimizer step.")
    try:
        return judge(Case(baseline, candidate, noise() if baseline.probed_steps else [], level, checks))
    except BadRecord as error:
        return Judgement("error", f"A record cannot be read: {error}.")


def _roles(baseline: Run, candidate: Run, noise: list[Run]) -> dict[str, Run]:
    return {"baseline": baseline, "candidate": candidate} | {f"noise run {run.folder.name}": run for run in noise}


def judge_folders(baseline: Run, candidate: Run, level: Level, checks: Checks) -> Judgement:
    """With the noise runs that the baseline's folder carries."""
    needs_noise = level == "rounding" and baseline.probed_steps and candidate.probed_steps
    folders = [path for path in sorted((baseline.folder / files.NOISE).glob("*")) if "+" not in path.name]
    try:
        noise = [open_run(folder) for folder in folders if needs_noise or baseline.is_script]
    except BadRecord as error:
        return Judgement("error", f"A noise run cannot be read: {error}.")
    if needs_noise and len(noise) < 2:
        return Judgement(
            "error", f"{baseline.folder} carries no noise runs. Give a baseline first, or set checks.level."
        )
    return _judge_runs(_roles(baseline, candidate, noise), level, checks, lambda: measure_noise(baseline, noise))


def judge_plan(plan: Plan, outcomes: dict[str, Outcome], review: Review | None = None) -> list[PairResult]:

    @functools.lru_cache(maxsize=4)
    def measured(baseline: PlannedRun, noise: tuple[PlannedRun, ...]) -> list[Sample]:
        return measure_noise(outcomes[baseline.folder].run, [outcomes[run.folder].run for run in noise])

    def judge_pair(pair: Pair) -> Judgement:
        baseline, candidate, *noise = (outcomes[run.folder].run for run in (pair.baseline, pair.candidate, *pair.noise))
        samples = functools.partial(measured, pair.baseline, pair.noise)
        judgement = _judge_runs(_roles(baseline, candidate, noise), pair.level, pair.checks, samples)
        return review(pair, judgement, baseline, samples) if review else judgement

    return [
        PairResult(point, judge_pair(point) if isinstance(point, Pair) else Judgement(point.verdict, point.reason))
        for point in plan.points
    ]
