"""Gets every run of a plan finished: from the output folder, from the cache, or by training."""

import dataclasses
import importlib
import shutil
from pathlib import Path

from orchestrator.launchers import Job
from orchestrator.launchers.local.scheduler import run_locally
from orchestrator.plan.machine import Machine
from orchestrator.plan.spec import Plan, PlannedRun
from orchestrator.record import files
from orchestrator.record.run import BadRecord, Fault, Run, seal
from orchestrator.report.progress import RunProgress
from orchestrator.report.result import Outcome
from orchestrator.store.cache import Cache, default_cache_dir, finished_run
from orchestrator.store.keys import Keys


class Runner:
    def __init__(self, plan: Plan, folder: Path, keys: Keys, progress: RunProgress) -> None:
        self._plan, self._folder, self._keys, self._progress = plan, folder.absolute(), keys, progress
        config = plan.request.config
        cache_dir = Path(config.cache_dir).expanduser() if config.cache_dir else default_cache_dir()
        self._cache = Cache(cache_dir, int(config.cache_max_gb * 2**30)) if config.cache else None
        self._outcomes: dict[str, Outcome] = {}

    def finish_all(self, machine: Machine) -> dict[str, Outcome]:
        missing = self._missing()
        jobs = [Job(run, self._folder / run.folder, self._keys.watch_variables(run.spec)) for run in missing]
        try:
            if jobs:
                run_locally(jobs, self._plan.request.config.launcher, machine, self)
        finally:
            if self._cache:
                self._cache.trim()
        return self._outcomes

    def _missing(self) -> list[PlannedRun]:
        """A run that only leaves a checkpoint is needed only if one that resumes it has to run."""
        needed = {run for pair in self._plan.pairs for run in (pair.baseline, pair.candidate, *pair.noise)}
        missing = []
        for run in reversed(self._plan.runs):
            if run not in needed:
                self._progress.ended(run, "not needed")
            elif not self._reuse(run):
                missing.append(run)
                needed.update([run.after] if run.after else [])
        return missing[::-1]

    def _reuse(self, planned: PlannedRun) -> bool:
        folder, key = self._folder / planned.folder, self._keys.key(planned.spec)
        run, source = finished_run(folder, key), "this folder"
        if run is None and self._cache and not planned.spec.stop_after:  # the cache holds no checkpoints
            run, source = self._cache.restore(key, folder), "the cache"
        if run is None:
            for stale in (files.MANIFEST, files.LOSSES):
                (folder / stale).unlink(missing_ok=True)
            return False
        self._outcomes[planned.folder] = Outcome(run, cached=True)
        self._progress.ended(planned, f"reused from {source}")
        return True

    def started(self, job: Job, how: str) -> None:
        self._progress.started(job.run, how)

    def idle(self) -> None:
        """The first ranks are importing their libraries, so this is the time to import ours."""
        importlib.import_module("orchestrator.launch.judging")

    def reached(self, job: Job, step: int) -> None:
        self._progress.reached(job.run, step)

    def retrying(self, job: Job, fault: Fault) -> None:
        self._progress.say(f"{job.run.name}: trying again, because {fault.message}")

    def ended(self, job: Job, fault: Fault | None, seconds: float) -> Fault | None:
        run = self._seal(job, fault, seconds)
        self._outcomes[job.run.folder] = Outcome(run, cached=False)
        if self._cache and run.cacheable and not job.run.spec.stop_after:
            try:
                self._cache.keep(run)
            except OSError as error:
                self._progress.say(f"{job.run.name}: could not be cached ({error})")
        self._progress.ended(job.run, run.fault.kind.replace("_", " ") if run.fault else f"done in {seconds:.1f} s")
        return run.fault

    def _seal(self, job: Job, fault: Fault | None, seconds: float) -> Run:
        from orchestrator.record.collect import collect

        key = self._keys.key(job.run.spec)
        try:
            run = (
                Run(folder=job.folder, fault=fault, seconds=seconds)
                if fault
                else collect(job.folder, key=key, seconds=seconds)
            )
            run = dataclasses.replace(run, cacheable=run.cacheable and self._keys.model_unchanged(job.run.spec))
            seal(run)
            return run
        except BadRecord as error:
            return self._seal(job, Fault("bad_record", str(error), files.LOGS), seconds)
        except OSError as error:
            return Run(
                folder=job.folder, fault=fault or Fault("disk_full", f"its record could not be written ({error})")
            )
        finally:
            shutil.rmtree(job.folder / files.SCRATCH, ignore_errors=True)
