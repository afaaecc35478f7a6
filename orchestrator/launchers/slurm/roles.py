"""What a frozen copy of twinrun is started as inside a job: a head, a node, or a detached launch's controller."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn


def main(command_line: Callable[[list[str]], int]) -> NoReturn:
    """Each role imports only what it needs. The controller is twinrun's own `collect` command."""
    role, *arguments = sys.argv[1:]
    if role == "controller":
        from orchestrator.launchers.slurm.scheduler_calls import Slurm

        signal.signal(signal.SIGUSR1, lambda *_: Slurm().requeue(os.environ["SLURM_JOB_ID"]))
        sys.exit(command_line(["collect", arguments[0]]))
    if role == "head":
        from orchestrator.launchers.slurm.head import run_head

        sys.exit(run_head(Path(arguments[0]), arguments[1]))
    from orchestrator.launchers.slurm.node import run_node

    sys.exit(run_node(Path(arguments[0]), Path(arguments[1]), float(arguments[2])))
