"""Starts a run warm or cold, and keeps the fork servers."""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from orchestrator.launchers import Job
from orchestrator.launchers.local.cold import ColdRun
from orchestrator.launchers.local.resources import Grant
from orchestrator.launchers.local.warm import ForkServer
from orchestrator.launchers.reaper import reaped
from orchestrator.plan.command import inherited_environment, run_variables
from orchestrator.plan.inputs.interpreter import Interpreter
from orchestrator.plan.spec import RunSpec

ServerKey = tuple[str, tuple[tuple[str, str], ...]]

_IDLE_SERVERS = 2


class Processes(Protocol):
    """The ranks of one run."""

    def succeeded(self) -> bool | None:
        """None while they are running."""

    def exits(self) -> dict[int, int]: ...

    def stop(self) -> None: ...


def server_key(spec: RunSpec) -> ServerKey:
    return spec.interpreter.executable, tuple(sorted(run_variables(spec).items()))


@functools.lru_cache(maxsize=16)
def _shadows_a_library(home: Path, interpreter: Interpreter) -> bool:
    def modules(folder: Path) -> set[str]:
        return {found.name for found in pkgutil.iter_modules([str(folder)])}

    elsewhere = (modules(Path(entry)) for entry in interpreter.path if Path(entry).resolve() != home)
    return not modules(home).isdisjoint(set(sys.stdlib_module_names).union(*elsewhere))


class Starter:
    """It lasts for a whole launch, so that later rounds of runs find their servers waiting."""

    def __init__(self, start: str | None) -> None:
        self._start = start
        self._servers: dict[ServerKey, ForkServer] = {}
        self._modules: list[str] = []
        self._reaper = contextlib.ExitStack()

    @functools.cached_property
    def _environment(self) -> dict[str, str]:
        return inherited_environment() | self._reaper.enter_context(reaped())

    def expect(self, specs: Iterable[RunSpec]) -> None:
        """Makes the servers import what these runs will need."""
        self._modules = sorted({spec.architecture.module for spec in specs if spec.architecture})

    def how(self, spec: RunSpec) -> str:
        if spec.device == "cuda":
            return "cold"  # a process that has touched CUDA cannot fork, and importing a library may touch it
        if spec.list_imports or (
            spec.side.is_script and _shadows_a_library(Path(spec.program.folder), spec.interpreter)
        ):
            return "cold"  # a fork server's imports are not the script's
        return self._start or ("warm" if sys.platform == "linux" else "cold")

    def start(self, job: Job, grant: Grant) -> Processes:
        spec, key = job.run.spec, server_key(job.run.spec)
        environment = self._environment | run_variables(spec)
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(grant.gpus)} if grant.gpus else {}
        if self.how(spec) == "cold":
            return ColdRun(job, environment | gpus, grant.port)
        if key not in self._servers or not self._servers[key].alive:
            self._servers[key] = ForkServer(spec.interpreter.executable, environment, self._modules)
        return self._servers[key].start(job, gpus, grant.port)

    def close_idle(self, *, in_use: set[ServerKey]) -> None:
        """Closes the servers that no waiting run needs, but for the first few, which a later round may."""
        for key in [key for key in self._servers if key not in in_use][_IDLE_SERVERS:]:
            self._servers.pop(key).close()

    def close(self) -> None:
        with self._reaper:
            while self._servers:
                self._servers.popitem()[1].close()
