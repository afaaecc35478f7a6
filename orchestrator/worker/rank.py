"""One rank: attach from outside, run the training script as `__main__`, and report how it ended."""

import contextlib
import os
import re
import sys
import sysconfig
import time
import traceback
from pathlib import Path
from typing import Any

from orchestrator.record import files
from orchestrator.secrets import Secrets
from orchestrator.worker import script
from orchestrator.worker.imported import imported_packages
from orchestrator.worker.log_writer import redirect_output
from orchestrator.worker.patches.checkpoint_files import CheckpointFiles

# Code that torch writes for itself as it runs.
_GENERATED = re.compile(r"torchinductor|[./]triton/cache/|_remote_module_non_scriptable")


def _code_in_doubt(main: str) -> bool:
    """Whether any code that ran lies outside what the launcher fingerprinted, or was edited after it did."""
    if not (since := int(os.environ.get("TWINRUN_FINGERPRINTED_AT", 0))):
        return False
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    roots = (*os.environ["TWINRUN_FINGERPRINTED"].split(os.pathsep), sysconfig.get_path("stdlib"))
    inside = tuple(f"{root}{os.sep}" for root in roots)
    for path in (os.path.realpath(main), *loaded):
        if isinstance(path, str) and not _GENERATED.search(path):
            with contextlib.suppress(OSError):
                if os.stat(path).st_ctime_ns >= since or not os.path.abspath(path).startswith(inside):  # noqa: PTH100, PTH116
                    return True
    return False


def _train(spec_path: Path, folder: Path, rank: int) -> dict[str, Any]:
    spec = files.read_json(spec_path)
    script.prepare(spec, folder)
    from orchestrator.worker.cpu_bridge import install_bridge
    from orchestrator.worker.tracker import StopTraining, Tracker

    observed = {"cpu_bridge": spec["cpu_bridge"] and install_bridge(spec["device"]), "stopped": False}
    tracker = Tracker(spec, folder, rank, spec_path.parent / (spec["weights_folder"] or ""))
    checkpoints = CheckpointFiles(folder) if spec["side"]["recipe"]["name"] == "script" else None
    try:
        script.run_script(spec, spec_path, folder)
    except StopTraining:
        observed["stopped"] = True
    tracker.finish()
    script.leave_group(wait=observed["stopped"])
    if checkpoints:
        observed["checkpoints"] = checkpoints.summary()
    if spec["list_imports"] and rank == 0:
        observed["imported"] = imported_packages()
    return {
        "observed": tracker.facts.summary() | observed,
        "backward_losses": [None if loss is None else repr(loss) for loss in tracker.losses],
        "code_in_doubt": _code_in_doubt(spec["script"]),
    }


def run_rank(spec_path: Path, folder: Path) -> int:
    rank = int(os.environ.get("RANK", 0))
    redirect_output(folder / files.rank_log(rank))
    (folder / files.SCRATCH).mkdir(exist_ok=True)
    secrets = Secrets()  # before the script can change its variables
    try:
        files.write_json(folder / files.rank_report(rank), _train(spec_path, folder, rank))
    except BaseException as error:
        report = {
            "time": time.time(),
            "error": "".join(traceback.format_exception_only(error)).strip(),
            "traceback": "".join(traceback.format_exception(error, limit=-6)),
        }
        with contextlib.suppress(OSError):  # the disk may be full; the exit code still tells
            files.write_json(folder / files.rank_report(rank), secrets.hide(report))
            traceback.print_exc(chain=not isinstance(error, SystemExit))
        return 1
    return 0
