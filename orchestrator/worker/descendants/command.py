"""Runs a user's `recipe.command`. The process that does so trains nothing itself."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from orchestrator.record import files, seats
from orchestrator.record.spec import RecordedSpec
from orchestrator.worker import script
from orchestrator.worker.descendants import own_ranks
from orchestrator.worker.descendants.lineage import STARTUP, Lineage

_PYTHON_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "deepspeed")


def _search_path(shims: Path) -> str:
    """PATH with the side's own environment first, behind shims that put twinrun back on PYTHONPATH.

    A wrapper often sets PYTHONPATH outright, and its Python would then go unobserved.
    """
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)))
    for name in _PYTHON_PROGRAMS:
        if program := shutil.which(name, path=path):
            python_path = f'{shlex.quote(str(STARTUP))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
            shim = f'#!/bin/sh\nPYTHONPATH={python_path} exec {shlex.quote(program)} "$@"\n'
            files.write_bytes(shims / name, os.fsencode(shim))
            (shims / name).chmod(0o755)
    return os.pathsep.join((str(shims), path))


def _check_trained(spec: RecordedSpec, lineage: Lineage) -> None:
    trained = seats.occupants(Path(lineage.folder))
    if not any(occupant.started_by == lineage.rank for occupant in trained.values()):
        raise RuntimeError(
            "the command ended, and no process of it was seen to take an optimizer step. twinrun reaches them through "
            "PYTHONPATH, so the command must keep that variable, and must start Python without -I, -E or -S"
        )
    if spec.starts_own_ranks and lineage.nodes == 1 and len(trained) < spec.world_size:
        raise RuntimeError(
            f"the command was to start {spec.world_size} ranks, and {len(trained)} trained. A command with "
            "{world_size} or {port} is run once. To start a program for each rank, put "
            "`torchrun --nproc_per_node {world_size} --no-python` before it"
        )


def run_command(spec: RecordedSpec, lineage: Lineage) -> None:
    """Raises SystemExit with the command's exit code if it fails."""
    folder = Path(lineage.folder)
    if spec.starts_own_ranks:
        if lineage.local_rank:
            return
        own_ranks.give_up_place(lineage)
    os.environ["PATH"] = _search_path(folder / files.SCRATCH / f"programs{lineage.rank}")
    if code := subprocess.call(script.arguments(spec, lineage)):
        raise SystemExit(code)
    _check_trained(spec, lineage)
