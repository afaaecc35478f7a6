"""Hands each pair's finished runs to the checks."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from orchestrator.checks.case import Case
from orchestrator.checks.crashes import nothing_to_compare, with_crash
from orchestrator.checks.early_failure import has_failed_so_far
from orchestrator.checks.follow_ups import next_follow_up, with_follow_ups
from orchestrator.checks.judge import judge, judge_without_noise
from orchestrator.checks.low_precision import check_low_precision
from orchestrator.checks.numeric.noise import Sample, measure_noise
from orchestrator.checks.scripts import resumed_unasked
from orchestrator.checks.stand_ins import DROPOUT_OFF
from orchestrator.checks.verdict import Check, FollowUpResult, Judgement
from orchestrator.config.schema import Bounds, Checks
from orchestrator.engine.late_runs import make_late
from orchestrator.engine.result import Outcome, PairResult
from orchestrator.plan.differences import default_level, recorded_differences
from orchestrator.plan.spec import FollowUp, Pair, PairRuns, Plan, PlannedRun
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Run, open_run
from orchestrator.record.trace import read_step

Found = TypeVar("Found", bound=Judgement | None)
Noise = Callable[[], list[Sample]]
# A second look at a judged pair, given its baseline and that baseline's noise. Goldens use it.
Review = Callable[[Pair, Judgement, Run, Noise], Judgement]

_SHARED = operator.attrgetter("shared")


def _unfit(roles: dict[str, Run]) -> Judgement | None:
    """The error of runs that cannot be judged at all; None if they can."""
    if error := nothing_to_compare(roles):
        return error
    if reason := resumed_unasked(roles):
        return Judgement("error", reason)
    return None


def _judge_sides(case: Case) -> Judgement | None:
    """The judgement that the two sides give by themselves; None if it needs the noise runs."""
    if error := _unfit(case.sides):
        return error
    judgement = judge_without_noise(case)
    return judgement and with_crash(judgement, case, case.sides)


def _judge_runs(case: Case, noise_runs: list[Run], noise: Noise) -> Judgement:
    """`case` lacks its samples, which are measured only if the runs can be judged at all."""
    roles = case.sides | {f"noise run {run.folder.name}": run for run in noise_runs}
    if error := _unfit(roles):
        return error
    if case.baseline.steps and not all(run.steps for run in noise_runs):
        return Judgement("error", "The baseline does not repeat itself: run again, it took no optimizer step.")
    judgement = judge(dataclasses.replace(case, samples=noise() if case.baseline.probed_steps else []))
    return with_crash(judgement, case, roles)


def _contained(judging: Callable[[], Found]) -> Found | Judgement:
    """The judgement, or an error in its place: one pair's exception must not cost another its verdict."""
    try:
        return judging()
    except BadRecord as error:
        return Judgement("error", f"A record cannot be read: {error}.")
    except Exception as error:
        raised, frame = f"{type(error).__name__}: {error}", traceback.extract_tb(error.__traceback__)[-1]
        where = f"it was raised in {frame.name}, at line {frame.lineno} of {Path(frame.filename).name}"
        return Judgement("error", f"twinrun could not judge this pair: {raised}.", diagnosis=(raised, where))


def _routes(baseline: Run) -> bool:
    """Whether its model routes tokens. One that does not has no ties to break."""
    with contextlib.suppress(BadRecord):  # which the judge will report
        return bool(baseline.probed_steps and read_step(baseline.folder, 1).notes["routing"])
    return False


def _noise_folders(baseline: Run, *, all_kinds: bool) -> list[Path]:
    """The folders of the noise runs that are of use, whether or not they have been made."""
    folders = [path for path in sorted((baseline.folder / files.NOISE).glob("*")) if "+" not in path.name]
    if not all_kinds:
        return [folder for folder in folders if folder.name == "repeat"]
    return [folder for folder in folders if folder.name != "ties" or _routes(baseline)]


def _judge_folders(baseline: Run, candidate: Run, checks: Checks) -> Judgement:
    differing = recorded_differences(baseline.settings, candidate.settings)
    level = checks.level or default_level(differing, baseline.spec, candidate.spec)
    case = Case(baseline, candidate, [], level, checks, tuple(differing))
    needs_noise = level == "rounding" and bool(baseline.probed_steps and candidate.probed_steps)
    folders = _noise_folders(baseline, all_kinds=needs_noise or baseline.is_script)
    if unmade := [folder for folder in folders if not (folder / files.MANIFEST).exists()]:
        if not checks.need_noise and (settled := _judge_sides(case)):
            return settled
        make_late(baseline, unmade)
    if not all((folder / files.MANIFEST).exists() for folder in folders):
        return Judgement(
            "error",
            f"These runs need the noise runs of {baseline.folder}, which its launch did not make. They can be made "
            "only in that launch's folder, while the code, the libraries and the environment are the same. "
            "Launch the baseline again with checks.noise.always=true.",
        )
    try:
        noise = list(map(open_run, folders))
    except BadRecord as error:
        return Judgement("error", f"A noise run cannot be read: {error}.")
    if needs_noise and not noise:
        return Judgement(
            "error", f"{baseline.folder} carries no noise runs. Give a baseline first, or set checks.level."
        )
    return _judge_runs(case, noise, lambda: measure_noise(baseline, noise))


def judge_folders(baseline: Run, candidate: Run, checks: Checks) -> Judgement:
    """Judges two finished runs, with the noise runs that the baseline's folder carries."""
    return _contained(lambda: _judge_folders(baseline, candidate, checks))


@dataclass(frozen=True)
class _Question:
    """A pair as it was asked, or one of its follow-ups, which is still to be judged."""

    pair: Pair
    runs: PairRuns
    checks: Checks
    controls: tuple[str, ...] = ()

    @property
    def shared(self) -> list[str]:
        """Questions are judged in this order, so a baseline's noise is measured once and then let go."""
        return [run.folder for run in (self.runs.baseline, *self.runs.noise)]


class Judging:
    """Judges a plan's pairs as their runs come in, and says which runs their verdicts need next."""

    def __init__(self, plan: Plan, outcomes: dict[str, Outcome]) -> None:
        self._plan, self._outcomes = plan, outcomes
        self._asked: dict[str, Judgement] = {}
        self._done: dict[str, list[FollowUpResult]] = {pair.name: [] for pair in plan.pairs}
        self._open = [_Question(pair, pair.runs, pair.checks) for pair in plan.pairs]
        self._noise = functools.lru_cache(maxsize=1)(self._measure)

    def _run(self, planned: PlannedRun) -> Run:
        return self._outcomes[planned.folder].run

    def _measure(self, baseline: PlannedRun, noise: tuple[PlannedRun, ...]) -> list[Sample]:
        return measure_noise(self._run(baseline), list(map(self._run, noise)))

    def _case(self, pair: Pair, runs: PairRuns, checks: Checks) -> Case:
        return Case(
            self._run(runs.baseline), self._run(runs.candidate), [], pair.level, checks, tuple(pair.differences)
        )

    def _lacking(self, runs: Iterable[PlannedRun]) -> list[PlannedRun]:
        return [run for run in runs if run.folder not in self._outcomes]

    def _useful_noise(self, runs: PairRuns) -> tuple[PlannedRun, ...]:
        return runs.noise if _routes(self._run(runs.baseline)) else runs.without_ties().noise

    def _judge(self, question: _Question, noise: tuple[PlannedRun, ...]) -> Judgement:
        case = self._case(question.pair, question.runs, question.checks)
        samples = functools.partial(self._noise, question.runs.baseline, noise)
        return _contained(lambda: _judge_runs(case, list(map(self._run, noise)), samples))

    def _judge_all_sides(self, questions: list[_Question]) -> list[Judgement] | None:
        """The judgements of questions that share a baseline; None if any of them needs its noise."""
        found = []
        for question in questions:
            case = self._case(question.pair, question.runs, question.checks)
            if not (question.pair.noise_on_demand and (judgement := _contained(functools.partial(_judge_sides, case)))):
                return None
            found.append(judgement)
        return found

    def _answer(self, questions: list[_Question]) -> list[PlannedRun]:
        """Judges questions that share a baseline and its noise, or else returns the runs that they lack."""
        first = (run for one in questions for run in one.runs.at_once(noise_on_demand=one.pair.noise_on_demand))
        if lacking := self._lacking(first):
            return lacking
        noise = self._useful_noise(questions[0].runs)
        if lacking := self._lacking(noise):
            judgements = self._judge_all_sides(questions)
        else:
            judgements = [self._judge(question, noise) for question in questions]
        if judgements is None:
            return lacking
        for question, judgement in zip(questions, judgements, strict=True):
            if question.controls:
                folders = question.runs.baseline.folder, question.runs.candidate.folder
                self._done[question.pair.name].append(FollowUpResult(question.controls, judgement, folders))
            else:
                self._asked[question.pair.name] = judgement
        return []

    def _follow_up(self, pair: Pair) -> _Question | None:
        """The next follow-up of a pair whose latest question has been answered; None if its verdict is final."""
        while (follow_up := self._next(pair)) and not follow_up.runs:
            self._done[pair.name].append(FollowUpResult(follow_up.controls, Judgement("skipped", follow_up.refusal)))
        if not (follow_up and follow_up.runs):
            return None
        if follow_up.controls == DROPOUT_OFF:  # which is judged in the pair's place
            return _Question(pair, follow_up.runs, pair.checks, follow_up.controls)
        # What the pair promises beyond equal numbers is not asked of it under a control.
        checks = dataclasses.replace(pair.checks, memory_saving=Bounds())
        if self._asked[pair.name].verdict != "fail":
            checks = dataclasses.replace(checks, require=[name for name in checks.require if name != "effect"])
        return _Question(pair, follow_up.runs, checks, follow_up.controls)

    def _next(self, pair: Pair) -> FollowUp | None:
        asked, done, baseline = self._asked[pair.name], self._done[pair.name], self._run(pair.baseline)
        if not (pair.follow_ups and asked.checks) or baseline.fault or self._run(pair.candidate).fault:
            return None
        low = self._case(pair, pair.runs, pair.checks).has_low_precision
        planned = {one.controls: one for one in pair.follow_ups}
        for controls in next_follow_up(asked, done, pair.controls, steps=baseline.steps, low_precision=low):
            if controls in planned:
                return planned[controls]
        return None

    def advance(self) -> list[PlannedRun]:
        """Judges all that has been run. Returns the runs that are needed next: none once every verdict is final."""
        needed: list[PlannedRun] = []
        untried, self._open = self._open, []
        while untried:
            answered: list[_Question] = []
            for _, sharing in itertools.groupby(sorted(untried, key=_SHARED), key=_SHARED):
                questions = list(sharing)
                lacking = self._answer(questions)
                needed += lacking
                (self._open if lacking else answered).extend(questions)
            untried = [question for done in answered if (question := self._follow_up(done.pair))]
        return list(dict.fromkeys(needed))

    def _has_failed_so_far(self, pair: Pair, written_in: Path, step: int) -> bool:
        baseline, noise = self._run(pair.baseline), self._useful_noise(pair.runs)
        if self._lacking(noise) or any(self._run(run).fault for run in (pair.baseline, *noise)):
            return False
        may_lose_dropout = any(follow_up.controls == DROPOUT_OFF for follow_up in pair.follow_ups)
        if may_lose_dropout and baseline.first_rank.random_draws is not None:
            return False
        # Its facts come only when it ends, and its settings lie in its own folder.
        candidate = dataclasses.replace(baseline, folder=baseline.folder.with_name(pair.candidate.name))
        case = Case(baseline, candidate, self._noise(pair.baseline, noise), pair.level, pair.checks)
        return has_failed_so_far(case, written_in, step)

    def has_failed_so_far(self, candidate: str, written_in: Path, step: int) -> bool:
        """Whether the run of this folder, which is in this step, has failed every pair that it serves."""
        pairs = [pair for pair in self._plan.pairs if pair.candidate.folder == candidate]
        with contextlib.suppress(Exception):  # a record that is being written may not fit together yet
            return all(self._has_failed_so_far(pair, written_in, step) for pair in pairs)
        return False

    def _low_precision(self, pair: Pair) -> Check | None:
        planned = {one.controls: one.runs for one in pair.follow_ups}
        for result in self._done[pair.name]:
            if "fp32" in result.controls and result.judgement.verdict == "pass":
                twins = (self._outcomes[folder].run for folder in result.folders)
                low = planned[DROPOUT_OFF] if DROPOUT_OFF[0] in result.controls else None
                return check_low_precision(self._case(pair, low or pair.runs, pair.checks), *twins)
        return None

    def _final(self, pair: Pair, review: Review | None) -> Judgement:
        judgement = self._asked[pair.name]
        if done := self._done[pair.name]:
            judgement = with_follow_ups(judgement, done, self._low_precision(pair))
        noise = functools.partial(self._noise, pair.baseline, self._useful_noise(pair.runs))
        return review(pair, judgement, self._run(pair.baseline), noise) if review else judgement

    def results(self, review: Review | None = None) -> list[PairResult]:
        results = []
        for point in self._plan.points:
            if isinstance(point, Pair):
                results.append(PairResult(point, _contained(functools.partial(self._final, point, review))))
            else:
                results.append(PairResult(point, Judgement(point.verdict, point.reason)))
        return results
