"""One node of one attempt: plain `accelerate launch`, with this node's rank and the address that all agree on."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from orchestrator.fingerprint import tree_identity
from orchestrator.launchers.ports import free_port
from orchestrator.launchers.reaper import reaped, under_subreaper
from orchestrator.launchers.slurm import job_files
from orchestrator.plan.command import inherited_environment, launch_arguments
from orchestrator.record import files
from orchestrator.record.run import Fault, FaultKind
from orchestrator.wording import plural

_REFUSAL = "twinrun-refusal: "
_LAST_WORDS = 2.0  # seconds for the other nodes to say how they failed, before srun stops them


def _changed(task: job_files.Task) -> str | None:
    frozen = frozenset(task.frozen)
    differing = (
        path
        for path, installed, digest in task.fingerprints
        if tree_identity(Path(path), installed=installed, skip=frozen) != digest
    )
    return next(differing, None)


def _refuse(kind: FaultKind, message: str) -> NoReturn:
    """Tells the head through srun's log, which a slow shared disk cannot hold back."""
    sys.exit(f"{_REFUSAL}{json.dumps([kind, message])}")


def refusal_in(log: str) -> Fault | None:
    """Why a node did not start its ranks, if one says so in this log."""
    if found := re.search(rf'{_REFUSAL}(\[".*"\])', log):
        kind, message = json.loads(found[1])
        return Fault(kind, message, files.LAUNCHER_LOG)
    return None


def own_gpus(needed: int, visible: str | None) -> str:
    """CUDA_VISIBLE_DEVICES for this run alone. A step sees all of its job's GPUs, and a lone Trainer would use them."""
    if visible is None:  # the site does not hand GPUs out
        return ",".join(map(str, range(needed)))
    names = [name for name in visible.split(",") if name]
    if len(names) < needed:
        _refuse(
            "job_failed",
            f"its ranks need {plural(needed, 'GPU')} on each node, and SLURM gave the step {len(names)}. "
            "Set launcher.gpus_per_node, in place of sbatch's own options for GPUs",
        )
    return ",".join(names[:needed])


def run_node(folder: Path, attempt: Path, file_timeout: float) -> int:
    meeting = attempt / "address.json"
    job_files.wait_for(attempt.exists, file_timeout)
    task, number = job_files.read_task(folder), int(os.environ["SLURM_PROCID"])
    if path := _changed(task):
        _refuse("changed", f"{path} has changed since the launch was submitted")
    if missing := [name for name, holder in task.secrets.items() if holder not in os.environ]:
        sys.exit(f"env.{missing[0]} is a secret, and was not stored. Run the launch's own command again.")
    secrets = {name: os.environ[holder] for name, holder in task.secrets.items()}
    environment = inherited_environment() | task.variables | secrets
    if task.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = own_gpus(task.gpus, environment.get("CUDA_VISIBLE_DEVICES"))
    if number == 0:
        files.write_json(meeting, [socket.gethostname(), free_port(set())])
    if not job_files.wait_for(meeting.exists, file_timeout + 120):
        sys.exit(f"The first node's address did not appear in {meeting}.")
    host, port = files.read_json(meeting)
    placed = ["--machine_rank", str(number), "--main_process_ip", host] if task.nodes > 1 else []
    with reaped() as mark:
        code = subprocess.call(
            under_subreaper([*task.command, *placed, *launch_arguments(folder, port, attempt)]),
            env=environment | mark,
            cwd=task.working_folder,
        )
    time.sleep(_LAST_WORDS if code and task.nodes > 1 else 0)
    return 1 if code else 0
