"""Holds a script's noise runs back, so that they can branch off the plain repeat after its set-up."""

from collections import defaultdict

from orchestrator.launchers import Job
from orchestrator.record import branches, files
from orchestrator.record.run import Run

_LEAST_SET_UP = 5.0  # seconds


def _least_set_up(baseline: Run) -> float:
    """Branches train one after another, which pays only if the set-up is most of a run."""
    return max(_LEAST_SET_UP, baseline.seconds / 2)


def _may_branch(job: Job, baseline: Run) -> bool:
    spec = job.run.spec
    is_one_process = len(baseline.observed) == 1 and not spec.side.recipe.command
    if not (spec.side.is_script and spec.device == "cpu" and is_one_process) or spec.side.checkpoint.at:
        return False
    training = baseline.steps * (baseline.step_seconds or 0.0)
    return not baseline.fault and baseline.seconds - training >= _least_set_up(baseline)


class Branches:
    """A *trunk* is the job of a plain repeat, for which other noise runs of its baseline are held."""

    def __init__(self, jobs: list[Job]) -> None:
        by_baseline: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            if job.noise_of and _may_branch(job, job.noise_of):
                by_baseline[str(job.noise_of.folder)].append(job)
        self._held: dict[Job, list[Job]] = {}
        for siblings in by_baseline.values():
            trunks = [job for job in siblings if job.run.spec.noise and job.run.spec.noise.kind == "repeat"]
            if trunks and len(siblings) > 1:
                self._held[trunks[0]] = [job for job in siblings if job is not trunks[0]]

    @property
    def held(self) -> set[Job]:
        return {job for jobs in self._held.values() for job in jobs}

    def offer(self, job: Job) -> None:
        """Tells a job that is about to start which runs are held for it, if any are."""
        if job in self._held and (baseline := job.noise_of):
            folders = [str(other.folder) for other in self._held[job]]
            offer = branches.Offer(folders, _least_set_up(baseline), baseline.first_rank.loss_digest)
            branches.write_offer(job.folder, offer)

    def has_declined(self, job: Job) -> bool:
        return job in self._held and (job.folder / branches.DECLINED).exists()

    def has_branched(self, job: Job) -> bool:
        return job in self._held and (job.folder / branches.BEGUN).exists()

    def release(self, job: Job) -> list[Job]:
        return self._held.pop(job, [])


def seconds_of_branch(job: Job) -> float:
    return float(files.read_json(job.folder / branches.SECONDS))
