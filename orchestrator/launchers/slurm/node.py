"""One node of one attempt: plain `accelerate launch`, with this node's rank and the address that all agree on."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from orchestrator.fingerprint import tree_identity
from orchestrator.launchers.ports import free_port
from orchestrator.launchers.reaper import reaped, under_subreaper
from orchestrator.launchers.slurm import job_files
from orchestrator.plan.command import inherited_environment, launch_arguments
from orchestrator.record import files

CHANGED = "changed since submission: "
_LAST_WORDS = 2.0  # seconds for the other nodes to say how they failed, before srun stops them


def _changed(task: job_files.Task) -> str | None:
    frozen = frozenset(task.frozen)
    differing = (
        path
        for path, installed, digest in task.fingerprints
        if tree_identity(Path(path), installed=installed, skip=frozen) != digest
    )
    return next(differing, None)


def run_node(folder: Path, attempt: Path, file_timeout: float) -> int:
    meeting = attempt / "address.json"
    job_files.wait_for(attempt.exists, file_timeout)
    task, number = job_files.read_task(folder), int(os.environ["SLURM_PROCID"])
    if path := _changed(task):
        sys.exit(f"{CHANGED}{path}")
    if missing := [name for name, holder in task.secrets.items() if holder not in os.environ]:
        sys.exit(f"env.{missing[0]} is a secret, and was not stored. Run the launch's own command again.")
    if number == 0:
        files.write_json(meeting, [socket.gethostname(), free_port(set())])
    if not job_files.wait_for(meeting.exists, file_timeout + 120):
        sys.exit(f"The first node's address did not appear in {meeting}.")
    host, port = files.read_json(meeting)
    placed = ["--machine_rank", str(number), "--main_process_ip", host] if task.nodes > 1 else []
    secrets = {name: os.environ[holder] for name, holder in task.secrets.items()}
    with reaped() as mark:
        code = subprocess.call(
            under_subreaper([*task.command, *placed, *launch_arguments(folder, port, attempt)]),
            env=inherited_environment() | task.variables | secrets | mark,
            cwd=task.working_folder,
        )
    time.sleep(_LAST_WORDS if code and task.nodes > 1 else 0)
    return code and 1
