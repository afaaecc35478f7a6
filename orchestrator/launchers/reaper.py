"""Makes sure that nothing outlives a launch, even when the launcher is killed.

Every process that a launch starts carries a mark in its environment. The reaper is a process of its own that
waits for the launcher's end of a pipe to close, however that happens, and then kills all that carry the mark.
"""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator

import psutil

_LAUNCH = "TWINRUN_LAUNCH"


def kill_marked(variable: str, value: str) -> None:
    """Goes on until none is left, since one may have been forking."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(variable) == value:
                    process.kill()
                    found = True
        if not found:
            return
        time.sleep(0.01)


@contextlib.contextmanager
def reaped() -> Iterator[dict[str, str]]:
    """Yields the mark, as variables to add to the environment."""
    mark = uuid.uuid4().hex
    command = [sys.executable, "-P", __file__, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield {_LAUNCH: mark}


if __name__ == "__main__":
    os.read(0, 1)
    kill_marked(_LAUNCH, sys.argv[1])
