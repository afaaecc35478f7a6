"""Cuts a pair down, for as long as it keeps its failure."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from orchestrator.commands.shrink.cuts import Cut, removals, size_cuts, stopping_at
from orchestrator.commands.shrink.settings import Settings
from orchestrator.commands.shrink.trials import Failure, Trial, Trials
from orchestrator.wording import plural

_PRECISION = ("train.precision", "model.dtype")


class NotShrunk(Exception):
    """Why there is no smaller pair to give."""


@dataclass(frozen=True)
class Shrunk:
    trial: Trial
    failure: Failure
    needed: dict[tuple[str, ...], Trial]  # for the keys of each setting that is left, the pair without it


def _together(cuts: Iterable[Cut], settings: Settings) -> Settings:
    return functools.reduce(lambda so_far, cut: cut.apply(so_far), cuts, settings)


def _deepest(cuts: Iterable[Cut]) -> list[Cut]:
    return [next(alternatives) for _, alternatives in itertools.groupby(cuts, key=lambda cut: cut.name)]


class Search:
    def __init__(self, trials: Trials, failure: Failure, say: Callable[[str], None]) -> None:
        self._trials, self._failure, self._say = trials, failure, say

    def _keeps_failure(self, trial: Trial) -> bool:
        return trial.failure is not None and trial.failure.is_same_as(self._failure)

    def _first_that_fails(self, *groups: list[Settings]) -> Trial | None:
        """Each group is one launch, which is made only if those before it had no such pair."""
        for group in groups:
            if found := next(filter(self._keeps_failure, self._trials.run(group)), None):
                assert found.failure
                self._failure = found.failure
                return found
        return None

    def _size_cuts(self, settings: Settings) -> list[Cut]:
        cuts = size_cuts(settings, self._failure.pair.baseline.spec, self._failure.first.step)
        return [cut for cut in cuts if cut.apply(settings) != settings]

    def _start(self, settings: Settings) -> Trial:
        """Most failures survive every cut in size at once, and all later trials are then quick."""
        self._say("Trying every size at its smallest")
        tiny = _together(_deepest(self._size_cuts(settings)), settings)
        short = stopping_at(self._failure.first.step, settings)
        if found := self._first_that_fails([tiny.without(*_PRECISION)], [tiny], [short], [settings]):
            return found
        (again,) = self._trials.run([settings])
        verdict = f"{again.judgement.verdict}: {again.judgement.reason}"
        raise NotShrunk(f"The pair no longer fails as it did. Run again, it gives {verdict}")

    def shrink(self, settings: Settings) -> Shrunk:
        current = self._start(settings)
        while True:
            settings = current.settings
            cuts = [*removals(settings, self._failure.pair.baseline.spec), *self._size_cuts(settings)]
            self._say(f"Trying {plural(len(cuts), 'cut')}")
            tried = list(zip(cuts, self._trials.run([cut.apply(settings) for cut in cuts]), strict=True))
            if not (harmless := _deepest(cut for cut, trial in tried if self._keeps_failure(trial))):
                return Shrunk(current, self._failure, {cut.removes: trial for cut, trial in tried if cut.removes})
            self._say(f"  the failure stays with each of: {', '.join(cut.name for cut in harmless)}")
            # Either of two settings may be enough for the failure, and then they cannot both go.
            most_first = [_together(harmless[:count], settings) for count in range(len(harmless), 0, -1)]
            found = self._first_that_fails(most_first[:1], most_first[1:])
            assert found  # the last of them is one cut, which was harmless
            current = found
