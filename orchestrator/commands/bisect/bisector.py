"""One bisection: its two ends, the search between them, and whether that explains the bad end."""

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path

from orchestrator.commands.bisect.search import Search
from orchestrator.commands.bisect.source import Source
from orchestrator.commands.bisect.trials import Trial, Trials
from orchestrator.config.schema import Point
from orchestrator.engine.result import Result
from orchestrator.errors import UsageError
from orchestrator.report.bisection import Bisection, BisectionProgress, Further, Try, write_json
from orchestrator.wording import plural

TRIES = "tries"


def _first_difference(trial: Trial) -> tuple[int, str, str | None] | None:
    first = trial.result.pairs[0].judgement.first_divergence if trial.result else None
    return (first.step, first.quantity, first.module) if first else None


def _folder_of(trial: Trial) -> str | None:
    return f"{TRIES}/{trial.result.folder.name}" if trial.result else None


def _imported_the_same(trial: Trial) -> bool:
    checks = trial.result.pairs[0].judgement.checks if trial.result else ()
    return any(check.name == "environment" and not check.details["differing"] for check in checks)


class Bisector:
    def __init__(
        self,
        point: Point,
        source: Source,
        command: Callable[[str], list[str]],
        folder: Path,
        progress: BisectionProgress,
    ) -> None:
        """`command` gives the bisection's command line from a given good end, without the overrides."""
        self._trials = Trials(point, source, command(source.good), progress)
        self._source, self._folder, self._progress = source, folder, progress
        self._command = lambda good: shlex.join([*command(good), *point.overrides])
        self._done: dict[str, Trial] = {}
        self._search = Search(source.parents)
        self.state = Bisection(
            kind=source.kind,
            name=source.name,
            good=source.good,
            bad=source.bad,
            has_feature=self._trials.has_feature,
            reason="The bisection has not finished.",
            command=self._command(source.good),
        )

    @property
    def shown(self) -> Result | None:
        """The result that explains the outcome: the first bad revision's, or else the latest."""
        trials = [self._done[self.state.first_bad]] if self.state.first_bad else reversed(self._done.values())
        return next((trial.result for trial in trials if trial.result), None)

    def _named(self, revision: str) -> str:
        return self._source.label(revision)

    def _try(self, revision: str, role: str) -> Trial:
        label, subject = self._named(revision), self._source.subject(revision)
        self._progress.trying(len(self._done) + 1, label, subject, role)
        trial = self._done[revision] = self._trials.at(revision, self._folder / TRIES / label)
        entry = Try(revision, label, subject, trial.mark, trial.reason, _folder_of(trial))
        self.state = dataclasses.replace(self.state, tried=(*self.state.tried, entry))
        write_json(self.state, self._folder)
        self._progress.tried(entry)
        return trial

    def _try_end(self, revision: str, role: str) -> Trial:
        trial = self._try(revision, role)
        if trial.refused and len(self._done) == 1:
            raise UsageError(f"The pair cannot be planned at the ends of this bisection: {trial.reason}")
        return trial

    def _fault_of_good_end(self) -> str | None:
        if not self._trials.has_feature:  # it is then every try's baseline
            return None
        trial, name = self._try_end(self._source.good, "the good end"), self._named(self._source.good)
        if trial.mark == "bad":
            return f"The good end, {name}, is already bad, so give an earlier one. {trial.reason}"
        return f"The good end, {name}, gets no verdict. {trial.reason}" if trial.mark == "skipped" else None

    def _fault_of_bad_end(self) -> str | None:
        trial = self._try_end(self._source.bad, "the bad end")
        good, bad = self._named(self._source.good), self._named(self._source.bad)
        if trial.mark == "bad":
            return None
        if trial.mark == "skipped" and self._trials.has_feature:
            return f"The bad end, {bad}, gets no verdict. {trial.reason}"
        if trial.mark == "skipped":
            return f"The good end, {good} (the baseline), cannot be compared with the bad end, {bad}. {trial.reason}"
        if self._trials.has_feature:
            return f"The ends agree: the pair passes at {bad} as it does at {good}, so there is nothing to find."
        reason = f"The ends agree: {bad} trains as {good} does, so there is nothing to find."
        if _imported_the_same(trial):
            reason += f" Both imported the same packages. Check that the run uses the code of {self._source.name}."
        return reason

    def _fault_of_forks(self) -> str | None:
        for fork in self._source.forks:
            if self._try(fork, "where the ends' histories part").mark != "good":
                return (
                    f"The good end is not an ancestor of the bad end, and {self._named(fork)}, where their histories "
                    "part, is not good. Give a good end that comes before it."
                )
        return None

    def _narrow(self) -> None:
        search = self._search
        marks = {"good": search.mark_good, "bad": search.mark_bad, "skipped": search.mark_skipped}
        while revision := search.next():
            role = f"{plural(len(search.suspects), self._source.kind)} left, about {search.tries_left} more to try"
            marks[self._try(revision, role).mark](revision)

    def _further(self, first_bad: str) -> Further | None:
        """How the bad end differs from the first bad revision, if it does."""
        bad = self._source.bad
        if first_bad == bad:
            return None
        name = f"{self._named(bad)}-against-{self._named(first_bad)}"
        self._progress.say(f"Checking whether {self._named(first_bad)} explains all that differs at the bad end")
        trial = self._trials.between(first_bad, bad, self._folder / TRIES / name)
        if trial.mark == "good":
            if not self._trials.has_feature or _first_difference(self._done[bad]) == _first_difference(
                self._done[first_bad]
            ):
                return None
            return Further(True, self._done[bad].reason, _folder_of(self._done[bad]), None)
        command = self._command(first_bad) if trial.mark == "bad" and not self._trials.has_feature else None
        return Further(trial.mark == "bad" or None, trial.reason, _folder_of(trial), command)

    def _conclusion(self) -> Bisection:
        source, suspects = self._source, self._search.suspects
        if len(suspects) > 1:
            listed = ", ".join(map(self._named, suspects[:20])) + ", and more" * (len(suspects) > 20)
            reason = f"The first bad {source.kind} is one of {listed}. All but the last of these had to be skipped."
            good = [entry.revision for entry in self.state.tried if entry.verdict == "good"]
            last_good = good[-1] if good else source.good
            return dataclasses.replace(self.state, last_good=last_good, suspects=tuple(suspects), reason=reason)
        (first_bad,) = suspects
        last_good, result = source.before(first_bad), self._done[first_bad].result
        assert result
        return dataclasses.replace(
            self.state,
            first_bad=first_bad,
            last_good=last_good,
            reason=f"The first bad {source.kind} of {source.name} is {self._named(first_bad)}, "
            f"and the last good one is {self._named(last_good)}.",
            subject=source.subject(first_bad),
            files=tuple(source.changed_files(first_bad)),
            diagnosis=(
                self._done[first_bad].reason,
                *result.plan.secrets().hide(result.pairs[0].judgement.diagnosis[1:]),
            ),
        )

    def run(self) -> Bisection:
        write_json(self.state, self._folder)
        if fault := self._fault_of_good_end() or self._fault_of_bad_end() or self._fault_of_forks():
            self.state = dataclasses.replace(self.state, reason=fault)
        else:
            self._narrow()
            self.state = self._conclusion()
        write_json(self.state, self._folder)
        if self.state.first_bad:
            self.state = dataclasses.replace(self.state, further=self._further(self.state.first_bad))
            write_json(self.state, self._folder)
        return self.state
