"""Hands each pair's finished runs to the checks."""

import dataclasses
import functools
import traceback
from collections.abc import Callable
from pathlib import Path

from orchestrator.checks.case import Case
from orchestrator.checks.judge import judge
from orchestrator.checks.numeric.noise import Sample, measure_noise
from orchestrator.checks.scripts import resumed_unasked
from orchestrator.checks.verdict import Judgement
from orchestrator.config.schema import Checks
from orchestrator.engine.result import Outcome, PairResult
from orchestrator.plan.differences import default_level, recorded_differences
from orchestrator.plan.spec import Pair, Plan
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Run, open_run

Noise = Callable[[], list[Sample]]
# A second look at a judged pair, given its baseline and that baseline's noise. Goldens use it.
Review = Callable[[Pair, Judgement, Run, Noise], Judgement]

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


def _judge_runs(case: Case, noise_runs: list[Run], noise: Noise) -> Judgement:
    """`case` lacks its samples, which are measured only if the runs can be judged at all."""
    roles = case.sides | {f"noise run {run.folder.name}": run for run in noise_runs}
    for role, run in roles.items():
        if run.fault:
            return Judgement("error", f"The {role} {_FAULTS[run.fault.kind]}: {run.fault.message.rstrip('.')}.")
    if reason := resumed_unasked(roles):
        return Judgement("error", reason)
    if case.baseline.steps and not all(run.steps for run in noise_runs):
        return Judgement("error", "The baseline does not repeat itself: run again, it took no optimizer step.")
    return judge(dataclasses.replace(case, samples=noise() if case.baseline.probed_steps else []))


def _contained(judging: Callable[[], Judgement]) -> Judgement:
    """The judgement, or an error in its place: one pair's exception must not cost another its verdict."""
    try:
        return judging()
    except BadRecord as error:
        return Judgement("error", f"A record cannot be read: {error}.")
    except Exception as error:
        raised, frame = f"{type(error).__name__}: {error}", traceback.extract_tb(error.__traceback__)[-1]
        where = f"it was raised in {frame.name}, at line {frame.lineno} of {Path(frame.filename).name}"
        return Judgement("error", f"twinrun could not judge this pair: {raised}.", diagnosis=(raised, where))


def _judge_folders(baseline: Run, candidate: Run, checks: Checks) -> Judgement:
    differing = recorded_differences(baseline.settings, candidate.settings)
    level = checks.level or default_level(differing, baseline.spec, candidate.spec)
    needs_noise = level == "rounding" and baseline.probed_steps and candidate.probed_steps
    folders = [path for path in sorted((baseline.folder / files.NOISE).glob("*")) if "+" not in path.name]
    try:
        noise = [open_run(folder) for folder in folders if needs_noise or baseline.is_script or folder.name == "repeat"]
    except BadRecord as error:
        return Judgement("error", f"A noise run cannot be read: {error}.")
    if needs_noise and len(noise) < 2:
        return Judgement(
            "error", f"{baseline.folder} carries no noise runs. Give a baseline first, or set checks.level."
        )
    case = Case(baseline, candidate, [], level, checks, tuple(differing))
    return _judge_runs(case, noise, lambda: measure_noise(baseline, noise))


def judge_folders(baseline: Run, candidate: Run, checks: Checks) -> Judgement:
    """Judges two finished runs, with the noise runs that the baseline's folder carries."""
    return _contained(lambda: _judge_folders(baseline, candidate, checks))


def _judge_pair(pair: Pair, outcomes: dict[str, Outcome], noise: Noise, review: Review | None) -> Judgement:
    baseline, candidate, *others = (outcomes[run.folder].run for run in (pair.baseline, pair.candidate, *pair.noise))
    case = Case(baseline, candidate, [], pair.level, pair.checks, tuple(pair.differences))
    judgement = _judge_runs(case, others, noise)
    return review(pair, judgement, baseline, noise) if review else judgement


def judge_plan(plan: Plan, outcomes: dict[str, Outcome], review: Review | None = None) -> list[PairResult]:
    """Pairs that share a baseline are judged together, so its noise is measured once and then let go."""
    sharing: dict[tuple[str, ...], list[Pair]] = {}
    for pair in plan.pairs:
        sharing.setdefault(tuple(run.folder for run in (pair.baseline, *pair.noise)), []).append(pair)
    judgements = {}
    for folders, pairs in sharing.items():
        baseline, *others = (outcomes[folder].run for folder in folders)
        noise = functools.cache(functools.partial(measure_noise, baseline, others))
        for pair in pairs:
            judgements[pair.name] = _contained(functools.partial(_judge_pair, pair, outcomes, noise, review))
    return [
        PairResult(point, judgements[point.name] if isinstance(point, Pair) else Judgement(point.verdict, point.reason))
        for point in plan.points
    ]
