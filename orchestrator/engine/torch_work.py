"""All of a launch's own work that needs torch, and where it is done: in a fork server's guest, or else here."""

import contextlib
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.checks.verdict import Judgement
from orchestrator.engine.result import Needs, Outcome
from orchestrator.engine.script_output import record_output
from orchestrator.engine.threads import import_checks, one_thread
from orchestrator.plan.spec import Plan
from orchestrator.record.run import Fault, Run

if TYPE_CHECKING:
    from orchestrator.engine.judging import Judging, Review


class _Work:
    """Each call brings all that it needs, so a fresh copy can take over from one that was lost."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._outcomes: dict[str, Outcome] = {}
        self._judging: Judging | None = None

    def prepare(self) -> None:
        import_checks()

    def collect(self, folder: Path, key: str, seconds: float) -> Run:
        from orchestrator.record.collect import collect

        with one_thread():
            return collect(folder, key=key, seconds=seconds)

    def collect_failed(self, folder: Path, fault: Fault, seconds: float) -> Run:
        from orchestrator.record.collect import collect_failed

        with one_thread():
            return collect_failed(folder, fault, seconds=seconds)

    def record_output(self, run: Run) -> None:
        with one_thread():
            record_output(run)

    def _judging_with(self, outcomes: dict[str, Outcome]) -> "Judging":
        from orchestrator.engine.judging import Judging

        self._outcomes.update(outcomes)
        self._judging = self._judging or Judging(self._outcomes)
        return self._judging

    def has_failed_so_far(self, outcomes: dict[str, Outcome], candidate: str, written_in: Path, step: int) -> bool:
        judging = self._judging_with(outcomes)
        with one_thread():
            return judging.has_failed_so_far(self._plan, candidate, written_in, step)

    def advance(self, plan: Plan, outcomes: dict[str, Outcome]) -> Needs:
        judging = self._judging_with(outcomes)
        with one_thread():
            return judging.advance(plan)

    def judgements(self, plan: Plan, outcomes: dict[str, Outcome], review: "Review | None") -> list[Judgement]:
        self.advance(plan, outcomes)
        with one_thread():
            return self._judging_with(outcomes).judgements(plan, review)


class TorchWork:
    def __init__(self, plan: Plan, find_guest: Callable[[], Connection | None] = lambda: None) -> None:
        self._here, self._find_guest = _Work(plan), find_guest
        self._guest: Connection | None = None

    def prepare(self) -> None:
        """Has the checks imported: by the launcher's guest if it has one, and otherwise here and now."""
        if self._guest or "torch" in sys.modules:
            return
        if guest := self._find_guest():
            with contextlib.suppress(OSError):
                guest.send(self._here)
                self._guest = guest
        else:
            self._here.prepare()

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._guest:
            try:
                self._guest.send((method, arguments))
                value, error = self._guest.recv()
            except (EOFError, OSError):
                self._guest = None
            else:
                if error:
                    raise error
                return value
        return getattr(self._here, method)(*arguments)

    def collect(self, folder: Path, *, key: str, seconds: float) -> Run:
        return self._call("collect", folder, key, seconds)

    def collect_failed(self, folder: Path, fault: Fault, *, seconds: float) -> Run:
        return self._call("collect_failed", folder, fault, seconds)

    def record_output(self, run: Run) -> None:
        self._call("record_output", run)

    def has_failed_so_far(self, outcomes: dict[str, Outcome], candidate: str, written_in: Path, step: int) -> bool:
        return self._call("has_failed_so_far", outcomes, candidate, written_in, step)

    def advance(self, plan: Plan, outcomes: dict[str, Outcome]) -> Needs:
        """Judges all that has been run. The plan has the follow-ups that were wished for so far."""
        return self._call("advance", plan, outcomes)

    def judgements(self, plan: Plan, outcomes: dict[str, Outcome], review: "Review | None") -> list[Judgement]:
        """The judgement of each of the plan's points. A review has to be one that can be pickled."""
        return self._call("judgements", plan, outcomes, review)
