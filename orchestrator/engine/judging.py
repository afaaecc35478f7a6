"""Hands each pair's finished runs to the checks."""

import dataclasses
import functools
import traceback
from collections.abc import Callable
from pathlib import Path

from orchestrator.checks.case import Case
from orchestrator.checks.follow_ups import next_follow_up, with_follow_ups
from orchestrator.checks.judge import judge
from orchestrator.checks.low_precision import check_low_precision
from orchestrator.checks.numeric.noise import Sample, measure_noise
from orchestrator.checks.scripts import resumed_unasked
from orchestrator.checks.verdict import Check, FollowUpResult, Judgement
from orchestrator.config.schema import Bounds, Checks
from orchestrator.engine.result import Outcome, PairResult
from orchestrator.plan.differences import default_level, recorded_differences
from orchestrator.plan.spec import FollowUp, Pair, PairRuns, Plan, PlannedRun
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Run, open_run
from orchestrator.record.spec import NoiseKind
from orchestrator.record.trace import read_step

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
    if needs_noise and not noise:
        return Judgement(
            "error", f"{baseline.folder} carries no noise runs. Give a baseline first, or set checks.level."
        )
    case = Case(baseline, candidate, [], level, checks, tuple(differing))
    return _judge_runs(case, noise, lambda: measure_noise(baseline, noise))


def judge_folders(baseline: Run, candidate: Run, checks: Checks) -> Judgement:
    """Judges two finished runs, with the noise runs that the baseline's folder carries."""
    return _contained(lambda: _judge_folders(baseline, candidate, checks))


class Judging:
    """Judges a plan's pairs as their runs come in, and says which runs their follow-ups need next."""

    def __init__(self, plan: Plan, outcomes: dict[str, Outcome]) -> None:
        self._plan, self._outcomes = plan, outcomes
        self._asked: dict[str, Judgement] = {}
        self._done: dict[str, list[FollowUpResult]] = {pair.name: [] for pair in plan.pairs}
        self._waiting: list[tuple[Pair, FollowUp]] = []
        self._noise = functools.lru_cache(maxsize=1)(self._measure)

    def _run(self, planned: PlannedRun) -> Run:
        return self._outcomes[planned.folder].run

    def _measure(self, baseline: PlannedRun, noise: tuple[PlannedRun, ...]) -> list[Sample]:
        return measure_noise(self._run(baseline), list(map(self._run, noise)))

    def _case(self, pair: Pair, runs: PairRuns, checks: Checks) -> Case:
        return Case(
            self._run(runs.baseline), self._run(runs.candidate), [], pair.level, checks, tuple(pair.differences)
        )

    def _judge(self, pair: Pair, runs: PairRuns, checks: Checks) -> Judgement:
        noise = functools.partial(self._noise, runs.baseline, runs.noise)
        return _contained(lambda: _judge_runs(self._case(pair, runs, checks), list(map(self._run, runs.noise)), noise))

    def _judge_follow_up(self, pair: Pair, follow_up: FollowUp) -> FollowUpResult:
        if not (runs := follow_up.runs):
            return FollowUpResult(follow_up.controls, Judgement("skipped", follow_up.refusal))
        # What the pair promises beyond equal numbers is not asked of it under a control.
        checks = dataclasses.replace(pair.checks, memory_saving=Bounds())
        if self._asked[pair.name].verdict != "fail":
            checks = dataclasses.replace(checks, require=[name for name in checks.require if name != "effect"])
        folders = runs.baseline.folder, runs.candidate.folder
        return FollowUpResult(follow_up.controls, self._judge(pair, runs, checks), folders)

    def _next(self, pair: Pair) -> FollowUp | None:
        asked, done, baseline = self._asked[pair.name], self._done[pair.name], self._run(pair.baseline)
        if not (pair.follow_ups and asked.checks):
            return None
        low = self._case(pair, pair.runs, pair.checks).has_low_precision
        planned = {one.controls: one for one in pair.follow_ups}
        for controls in next_follow_up(asked, done, pair.controls, steps=baseline.steps, low_precision=low):
            if controls in planned:
                return _without_needless_runs(planned[controls], baseline)
        return None

    def advance(self) -> list[PlannedRun]:
        """Judges all that has been run. Returns the runs that are needed next: none once every verdict is final."""
        for pair in sorted(self._plan.pairs, key=lambda pair: _sharing(pair.runs)):
            if pair.name not in self._asked:
                self._asked[pair.name] = self._judge(pair, pair.runs, pair.checks)
        while True:
            for pair, follow_up in sorted(self._waiting, key=lambda waiting: _sharing(waiting[1].runs)):
                self._done[pair.name].append(self._judge_follow_up(pair, follow_up))
            self._waiting = [(pair, chosen) for pair in self._plan.pairs if (chosen := self._next(pair))]
            needed = [run for _, one in self._waiting for run in one.runs or () if run.folder not in self._outcomes]
            if needed or not self._waiting:
                return list(dict.fromkeys(needed))

    def _low_precision(self, pair: Pair) -> Check | None:
        for result in self._done[pair.name]:
            if "fp32" in result.controls and result.judgement.verdict == "pass":
                twins = (self._outcomes[folder].run for folder in result.folders)
                return check_low_precision(self._case(pair, pair.runs, pair.checks), *twins)
        return None

    def _final(self, pair: Pair, review: Review | None) -> Judgement:
        judgement = self._asked[pair.name]
        if done := self._done[pair.name]:
            judgement = with_follow_ups(judgement, done, self._low_precision(pair))
        noise = functools.partial(self._noise, pair.baseline, pair.noise)
        return review(pair, judgement, self._run(pair.baseline), noise) if review else judgement

    def results(self, review: Review | None = None) -> list[PairResult]:
        results = []
        for point in self._plan.points:
            if isinstance(point, Pair):
                results.append(PairResult(point, _contained(functools.partial(self._final, point, review))))
            else:
                results.append(PairResult(point, Judgement(point.verdict, point.reason)))
        return results


def _sharing(runs: PairRuns | None) -> list[str]:
    """Pairs are judged in this order, so a baseline's noise is measured once and then let go."""
    return [run.folder for run in (runs.baseline, *runs.noise)] if runs else []


def _without_needless_runs(follow_up: FollowUp, baseline: Run) -> FollowUp:
    """By now it is known whether the model routes. If not, it has no ties to break."""
    if follow_up.runs is None or read_step(baseline.folder, 1).notes["routing"]:
        return follow_up
    noise = tuple(run for run in follow_up.runs.noise if run.spec.noise != NoiseKind("ties"))
    return dataclasses.replace(follow_up, runs=dataclasses.replace(follow_up.runs, noise=noise))
