"""Gives a script that is started again the files that it left, as a restarted job finds them."""

import shutil
import time
from pathlib import Path

from orchestrator.record import files
from orchestrator.worker.overlay.view import suspended


def _copy(source: str, target: str) -> None:
    if Path(source).is_file():  # and no named pipe
        shutil.copy2(source, target)


@suspended()
def copy_earlier_output(earlier: Path, folder: Path) -> None:
    """The first process to get here makes the copy, and the others wait for it."""
    claim, done = folder / files.SCRATCH / "copying", folder / files.SCRATCH / "copied"
    try:
        claim.mkdir(parents=True)
    except FileExistsError:
        while not done.exists():
            time.sleep(0.05)
        return
    for part in (files.SCRIPT_OUTPUT, files.WRITTEN):
        if (earlier / part).exists():
            shutil.copytree(earlier / part, folder / part, symlinks=True, dirs_exist_ok=True, copy_function=_copy)
    done.touch()
