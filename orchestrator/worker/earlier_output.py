"""Gives a script that is started again the `{output_dir}` that it left, as a restarted job finds it."""

import shutil
import time
from pathlib import Path

from orchestrator.record import files


def copy_earlier_output(earlier: Path, folder: Path) -> None:
    """The first process to get here makes the copy, and the others wait for it."""
    claim, done = folder / files.SCRATCH / "copying", folder / files.SCRATCH / "copied"
    try:
        claim.mkdir(parents=True)
    except FileExistsError:
        while not done.exists():
            time.sleep(0.05)
        return
    shutil.copytree(earlier / files.SCRIPT_OUTPUT, folder / files.SCRIPT_OUTPUT, symlinks=True, dirs_exist_ok=True)
    done.touch()
