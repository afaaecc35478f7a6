"""Chooses the revision to try next, in a history that may have merges and revisions that cannot run."""

import math
from collections.abc import Mapping, Sequence


class Search:
    """Narrows down the suspects. Sets of revisions are held as the bits of an integer."""

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        """`parents` has each revision after the good end, with parents before their children and the bad end last."""
        self._revisions = list(parents)
        self._bit = {revision: 1 << place for place, revision in enumerate(parents)}
        self._history: dict[str, int] = {}  # of each revision, itself and its ancestors
        for revision, own_parents in parents.items():
            self._history[revision] = self._bit[revision]
            for parent in own_parents:
                self._history[revision] |= self._history.get(parent, 0)
        self.bad = self._revisions[-1]  # the earliest that is known to be bad
        self._suspects, self._skipped = self._history[self.bad], 0

    @property
    def suspects(self) -> list[str]:
        """The revisions that may still be the first bad one, the oldest first."""
        return [revision for revision in self._revisions if self._suspects & self._bit[revision]]

    @property
    def tries_left(self) -> int:
        return math.ceil(math.log2(self._suspects.bit_count()))

    def mark_good(self, revision: str) -> None:
        self._suspects &= ~self._history[revision]

    def mark_bad(self, revision: str) -> None:
        self.bad = revision
        self._suspects &= self._history[revision]

    def mark_skipped(self, revision: str) -> None:
        self._skipped |= self._bit[revision]

    def _suspects_up_to(self, revision: str) -> int:
        return (self._history[revision] & self._suspects).bit_count()

    def next(self) -> str | None:
        """The revision that splits the suspects most evenly; None if none is left to try."""
        count = self._suspects.bit_count()
        skipped = (self._skipped & self._suspects).bit_count()
        # Broken revisions come in runs, so each further one moves the aim further from the middle, to either side.
        aim = count / 2 + (-1) ** skipped * min(2**skipped - 1, count / 3)
        untried = [one for one in self.suspects if one != self.bad and not self._skipped & self._bit[one]]
        return min(untried, key=lambda revision: abs(self._suspects_up_to(revision) - aim), default=None)
