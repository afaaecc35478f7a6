"""One rank: attach from outside, run the training script as `__main__`, and report how it ended."""

import contextlib
import faulthandler
import os
import re
import sys
import sysconfig
import time
import traceback
import types
from pathlib import Path
from typing import Any

from orchestrator.record import files

# Code that torch writes for itself as it runs.
_GENERATED = re.compile(r"torchinductor|[./]triton/cache/|_remote_module_non_scriptable")


def _redirect_output(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()


def _arguments(spec: dict[str, Any], spec_path: Path, folder: Path) -> list[str]:
    train = spec["side"]["train"]
    values = {
        "settings": spec_path,
        "loss_file": folder / files.LOSS_FILE,
        "output_dir": folder / files.SCRIPT_OUTPUT,
        "micro_batch": spec["micro_batch"],
        **{key: train[key] for key in ("grad_accum", "steps", "seed")},
    }
    return [re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), arg) for arg in spec["args"]]


def _run_script(script: str, arguments: list[str], frozen: Path) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    try:
        exec(
            compile((frozen if frozen.exists() else Path(script)).read_bytes(), script, "exec", dont_inherit=True),
            vars(main),
        )
    except SystemExit as stop:
        if stop.code:
            raise


def _code_in_doubt(script: str) -> bool:
    """Whether any code that ran lies outside what the launcher fingerprinted, or was edited after it did."""
    if not (since := int(os.environ.get("TWINRUN_FINGERPRINTED_AT", 0))):
        return False
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    roots = (*os.environ["TWINRUN_FINGERPRINTED"].split(os.pathsep), sysconfig.get_path("stdlib"))
    inside = tuple(f"{root}{os.sep}" for root in roots)
    for path in (os.path.realpath(script), *loaded):
        if isinstance(path, str) and not _GENERATED.search(path):
            with contextlib.suppress(OSError):
                if os.stat(path).st_ctime_ns >= since or not os.path.abspath(path).startswith(inside):  # noqa: PTH100, PTH116
                    return True
    return False


def _train(spec_path: Path, folder: Path, rank: int) -> dict[str, Any]:
    from orchestrator.worker.bridge import install_bridge
    from orchestrator.worker.tracker import Tracker

    spec = files.read_json(spec_path)
    bridged = spec["cpu_bridge"] and install_bridge(spec["device"])
    tracker = Tracker(spec, folder, rank)
    _run_script(spec["script"], _arguments(spec, spec_path, folder), spec_path.with_name(files.FROZEN_SCRIPT))
    tracker.finish()
    return {
        "observed": tracker.facts.summary() | {"cpu_bridge": bridged},
        "backward_losses": [repr(loss) for loss in tracker.losses],
        "code_in_doubt": _code_in_doubt(spec["script"]),
    }


def run_rank(spec_path: Path, folder: Path) -> int:
    rank = int(os.environ.get("RANK", 0))
    _redirect_output(folder / files.rank_log(rank))
    (folder / files.SCRATCH).mkdir(exist_ok=True)
    try:
        files.write_json(folder / files.rank_report(rank), _train(spec_path, folder, rank))
    except BaseException as error:
        report = {
            "time": time.time(),
            "error": "".join(traceback.format_exception_only(error)).strip(),
            "traceback": "".join(traceback.format_exception(error, limit=-6)),
        }
        with contextlib.suppress(OSError):  # the disk may be full; the exit code still tells
            files.write_json(folder / files.rank_report(rank), report)
            traceback.print_exc()
        return 1
    return 0
