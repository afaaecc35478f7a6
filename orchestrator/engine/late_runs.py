"""Makes runs that a finished launch planned and did not need, as its baseline's noise runs may be."""

import contextlib
from pathlib import Path

from orchestrator.engine.progress import Progress
from orchestrator.engine.runner import Runner, has_its_copies
from orchestrator.errors import UsageError
from orchestrator.launchers.registry import launcher_for
from orchestrator.plan.stored import FILE, load_plan
from orchestrator.record.run import Run
from orchestrator.store import output
from orchestrator.store.keys import Keys


def make_late(baseline: Run, folders: list[Path]) -> None:
    """Makes the runs that are planned in these folders, if the baseline's key is still what it was.

    The key covers the code, the libraries, the variables and the machine. So nothing is started for a launch that was
    made elsewhere, and no run of other code is taken for the baseline's noise.
    """
    launch = next((parent for parent in baseline.folder.resolve().parents if (parent / FILE).exists()), None)
    if launch is None:
        return
    with contextlib.suppress(UsageError, OSError):
        plan, keys = load_plan(launch, with_documents=True)
        launcher, asked = launcher_for(plan.launcher), {folder.resolve() for folder in (baseline.folder, *folders)}
        runs = [run for run in plan.all_runs if launch / run.folder in asked]
        if launcher.hardware is None or baseline.key not in (keys[run.folder] for run in runs):
            return
        if not all(has_its_copies(run, launch) for run in runs):
            return
        fingerprints = Keys(launcher.hardware)
        if any(fingerprints.key(earlier.spec) != keys[earlier.folder] for run in runs for earlier in run.chain):
            return
        with output.hold(launch, waiting=lambda: None), contextlib.closing(launcher):
            runner = Runner(plan, launch, keys, Progress(), fingerprints=fingerprints)
            launcher.run_more(plan, runner.missing(runs, keep_faults=True), launch, runner)
