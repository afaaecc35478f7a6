"""One rank: attach from outside, run the training script as `__main__`, and report how it ended."""

import contextlib
import os
import sys
import sysconfig
import time
import traceback
from pathlib import Path
from typing import Any

from orchestrator.record import files
from orchestrator.record.spec import RecordedSpec
from orchestrator.secrets import Secrets
from orchestrator.worker import script
from orchestrator.worker.imported import imported_packages
from orchestrator.worker.kernel_advice import kernel_advice
from orchestrator.worker.log_writer import redirect_output
from orchestrator.worker.opened_files import GENERATED, OpenedFiles
from orchestrator.worker.patches.checkpoint_files import CheckpointFiles
from orchestrator.worker.steps import StopTraining


def _code_in_doubt(main: str) -> bool:
    """Whether any code that ran lies outside what the launcher fingerprinted, or was edited after it did."""
    if not (since := int(os.environ.get("TWINRUN_FINGERPRINTED_AT", 0))):
        return False
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    roots = (*os.environ["TWINRUN_FINGERPRINTED"].split(os.pathsep), sysconfig.get_path("stdlib"))
    inside = tuple(f"{root}{os.sep}" for root in roots)
    left_out = tuple(f"{part}{os.sep}" for part in os.environ["TWINRUN_FINGERPRINTED_BUT"].split(os.pathsep))
    for path in (os.path.realpath(main), *loaded):
        if not isinstance(path, str) or GENERATED.search(path):
            continue
        place = f"{os.path.abspath(path)}{os.sep}"  # noqa: PTH100
        with contextlib.suppress(OSError):
            if Path(path).stat().st_ctime_ns >= since or not place.startswith(inside) or place.startswith(left_out):
                return True
    return False


def _train(spec: RecordedSpec, spec_path: Path, folder: Path, rank: int) -> dict[str, Any]:
    script.prepare(spec, folder)
    from orchestrator.worker.attach import attach  # imports torch

    tracker, facts = attach(spec, spec_path.parent, folder, rank)
    checkpoints = CheckpointFiles(folder) if spec.is_script else None
    earlier = [spec_path.parent / name for name in (spec.previous_folder, spec.weights_folder) if name]
    OpenedFiles(folder, rank, [spec_path.parent, *earlier]).watch()  # last, so that it sees a call before other patches
    try:
        script.run_script(spec, spec_path, folder)
    except StopTraining:
        facts.seen.stopped = True
    tracker.finish()
    script.leave_group(wait=facts.seen.stopped)
    if checkpoints:
        facts.seen.checkpoints = checkpoints.summary()
    if spec.list_imports and rank == 0:
        facts.seen.imported = imported_packages()
    return {
        "observed": facts.seen.to_json(),
        "backward_losses": [None if loss is None else repr(loss) for loss in facts.losses],
        "code_in_doubt": _code_in_doubt(spec.script),
    }


def run_rank(spec_path: Path, folder: Path) -> int:
    rank = int(os.environ.get("RANK", 0))
    redirect_output(folder / files.rank_log(rank))
    (folder / files.SCRATCH).mkdir(exist_ok=True)
    secrets = Secrets()  # before the script can change its variables
    spec = RecordedSpec.of(files.read_json(spec_path))
    try:
        files.write_json(folder / files.rank_report(rank), _train(spec, spec_path, folder, rank))
    except BaseException as error:
        report = {
            "time": time.time(),
            "error": "".join(traceback.format_exception_only(error)).strip(),
            "advice": kernel_advice(error, spec),
            "traceback": "".join(traceback.format_exception(error, limit=-6)),
        }
        with contextlib.suppress(OSError):  # the disk may be full; the exit code still tells
            files.write_json(folder / files.rank_report(rank), secrets.hide(report))
            traceback.print_exc(chain=not isinstance(error, SystemExit))
        return 1
    return 0
