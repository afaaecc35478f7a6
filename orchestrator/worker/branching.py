"""Forks a script's noise runs off one process, once that has done the script's set-up.

The script has been told the paths of the plain repeat's folder. So the branches run there, one after another, and
each one's files are then moved to its own folder. The plain repeat comes last, and must have the baseline's losses.
That shows that neither the fork nor an earlier branch has changed the training.
"""

import os
import random
import shutil
import sys
import time
from pathlib import Path
from typing import NoReturn

from orchestrator.record import branches, files, seats
from orchestrator.record.spec import RecordedSpec
from orchestrator.worker.controls.perturbation import Perturbation
from orchestrator.worker.descendants.lineage import Lineage
from orchestrator.worker.fork_safety import ForkSafety
from orchestrator.worker.model_view import ModelView
from orchestrator.worker.observer import Observer
from orchestrator.worker.overlay.view import suspended
from orchestrator.worker.patches import concurrency

_PARTS = (files.SCRATCH, files.SCRIPT_OUTPUT, files.WRITTEN, files.PROBE)  # all that a run writes, but for its log


def _say(text: str) -> None:
    os.write(2, f"[twinrun: {text}]\n".encode(errors="replace"))


def _move_parts(source: Path, target: Path) -> None:
    for part in _PARTS:
        shutil.rmtree(target / part, ignore_errors=True)
        if (source / part).exists():
            (source / part).rename(target / part)


class Branching(Observer):
    """The set-up ends at the first forward pass of training, or when the script is about to start threads."""

    def __init__(self, offer: branches.Offer, lineage: Lineage) -> None:
        self._offer, self._lineage, self._folder = offer, lineage, Path(lineage.folder)
        self.perturbation = Perturbation(micro_batches_done=0)
        self._safety = ForkSafety()
        self._began, self._has_decided = time.monotonic(), False
        self._positions: dict[int, int] = {}
        self._working_folder = Path()
        concurrency.watch(self._set_up_ends)

    def model_found(self, model: ModelView) -> None:
        self._set_up_ends()

    def _set_up_ends(self) -> None:
        if self._has_decided or self._lineage.is_descendant:
            return
        self._has_decided = True
        if time.monotonic() - self._began < self._offer.least_set_up:
            (self._folder / branches.DECLINED).touch()
        elif obstacle := self._safety.obstacle():
            _say(f"the other noise runs start afresh, because {obstacle}")
            (self._folder / branches.DECLINED).touch()
        else:
            (self._folder / branches.BEGUN).touch()
            self._branch()

    def _branch(self) -> None:
        """Returns in each branch, and never in the process that did the set-up."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._positions, self._working_folder = self._safety.read_positions(), Path.cwd()
        try:
            for target in map(Path, self._offer.folders):
                noise = RecordedSpec.of(files.read_json(target / files.SPEC)).noise
                assert noise
                self._copy_parts(target / branches.AFTER_SET_UP)
                began = time.monotonic()
                if self._fork(target.name):
                    self.perturbation.begin(noise)
                    return
                self._hand_over(target, time.monotonic() - began)
            if self._fork(self._folder.name):
                return
            report = files.read_json(self._folder / files.rank_report(0))
        except OSError as error:
            self._give_up(str(error))
        if report["observed"]["loss_digest"] != self._offer.loss_digest:
            self._give_up("the plain repeat did not have the baseline's losses")
        os._exit(0)

    def _fork(self, name: str) -> bool:
        """True in the branch. False in this process, once the branch has trained."""
        _say(f"{name} branches off here")
        for descriptor, position in self._positions.items():
            os.lseek(descriptor, position, os.SEEK_SET)
        os.chdir(self._working_folder)  # it may be among the parts that were replaced
        state = random.getstate()
        if not (branch := os.fork()):
            random.setstate(state)  # Python seeds it anew in a forked process
            self._lineage.take_over()
            return True
        if os.waitpid(branch, 0)[1]:
            self._give_up(f"{name} failed")
        if [occupant.process for occupant in seats.occupants(self._folder).values()] != [branch]:
            self._give_up("the script trains in a process of its own")
        return False

    @suspended()
    def _copy_parts(self, target: Path) -> None:
        shutil.rmtree(target, ignore_errors=True)
        for part in _PARTS:
            if (self._folder / part).exists():
                shutil.copytree(self._folder / part, target / part, symlinks=True)

    @suspended()
    def _hand_over(self, target: Path, seconds: float) -> None:
        """Moves a branch's files to its own folder, and puts back those that the set-up had left."""
        _move_parts(self._folder, target)
        _move_parts(target / branches.AFTER_SET_UP, self._folder)
        (target / branches.AFTER_SET_UP).rmdir()
        files.write_json(target / branches.SECONDS, seconds)
        note = f"[twinrun: this run branched off after the set-up of {self._folder.name}, whose log has its output]\n"
        files.write_bytes(target / files.rank_log(0), note.encode())

    def _give_up(self, reason: str) -> NoReturn:
        """The launcher then starts all of the runs afresh."""
        _say(f"no branch counts, because {reason}")
        os._exit(1)
