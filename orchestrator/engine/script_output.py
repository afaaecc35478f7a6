"""What a script has left in its `{output_dir}`, for the checks and for the run that resumes it."""

import shutil

from orchestrator.record import files
from orchestrator.record.run import Fault, Run
from orchestrator.wording import plural


def missing_checkpoint(run: Run) -> Fault | None:
    """The fault of a script that was to stop at a step of `checkpoint.at`, and has no checkpoint of that step."""
    if not (run.is_script and run.spec.saves_checkpoint):
        return None
    step, saved_after = run.spec.last_step, run.first_rank.saved_after
    mend = "Make the script save there, or change checkpoint.at"
    if not run.first_rank.steps:
        message = "it took no optimizer step"
    elif run.steps < step:
        message = f"it ended after {plural(run.steps, 'step')}, before checkpoint.at={step}"
    elif saved_after and step not in saved_after and not run.first_rank.reloads:
        message = f"it last saved after step {saved_after[-1]}, and was stopped after step {step}. {mend}"
    elif not any(path.is_file() for path in (run.folder / files.SCRIPT_OUTPUT).rglob("*")):
        message = f"it had saved nothing in {{output_dir}} when it was stopped after step {step}. {mend}"
    else:
        return None
    return Fault("no_checkpoint", message, files.LOGS)


def record_output(run: Run) -> None:
    """Sketches what a finished script has saved. A noise run's files are then of no more use, and may be large."""
    if not (run.is_script and run.probed_steps) or run.spec.saves_checkpoint:
        return
    from orchestrator.engine.saved_files.sketching import sketch_saved_files  # imports torch

    sketch_saved_files(run.folder)
    if run.spec.noise:
        earlier = run.folder.parent.glob(f"{run.folder.name}+to_step_*")
        for folder in (run.folder, *earlier):
            shutil.rmtree(folder / files.SCRIPT_OUTPUT, ignore_errors=True)
