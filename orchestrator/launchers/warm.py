"""A warm start: the ranks are forked from a server that has already imported everything."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from orchestrator import paths
from orchestrator.launchers.reaper import kill_living, kill_tree, under_subreaper
from orchestrator.plan.command import Placement, launch_arguments
from orchestrator.record import files

_GRACE = 0.3  # seconds for the other ranks to report, once one has failed
_FORK_HOOK = "orchestrator.worker.fork_hook"


def _started_at(process: psutil.Process) -> float:
    """When it started; for one that has just ended, later than any other."""
    try:
        return process.create_time()
    except psutil.Error:
        return math.inf


@dataclass(frozen=True, kw_only=True)
class WarmRequest:
    executable: str
    variables: dict[str, str]  # beyond the inherited ones
    late_variables: dict[str, str]  # which no import depends on: the run's GPUs, and twinrun's own
    cuda: bool
    planned_in: Path
    folder: Path  # that gets what the run writes
    port: int
    working_folder: str | None = None
    placement: Placement | None = None


class ForkServer:
    """Imports under its first run's variables, and declines a later run that differs in any that an import read."""

    def __init__(self, first: WarmRequest, inherited: dict[str, str], modules: list[str], *, with_guest: bool) -> None:
        self.first_request, self._inherited = first, inherited
        self.read_at_import: set[str] = set()  # so far as it has said
        self.cuda_obstacle: str | None = None
        self.guest: Connection | None = None
        guests_end = None
        if with_guest:
            self.guest, guests_end = Pipe()
        settings = {
            "modules": [*modules, _FORK_HOOK],
            "cuda": first.cuda,
            "guest": guests_end.fileno() if guests_end else None,
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            under_subreaper([first.executable, str(paths.WORKER_ENTRY), "--serve", json.dumps(settings)]),
            env=inherited | first.variables | first.late_variables,
            cwd=first.working_folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pass_fds=[guests_end.fileno()] if guests_end else [],
            bufsize=0,
            start_new_session=True,
        )
        if guests_end:
            guests_end.close()
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        os.set_blocking(self._replies.fileno(), False)
        self._unread = b""
        self._runs: list[WarmRun] = []
        self._ranks: dict[int, tuple[WarmRun, int]] = {}

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def is_idle(self) -> bool:
        return all(run.stopped for run in self._runs)

    def start(self, asked: WarmRequest) -> "WarmRun":
        first, variables = self.first_request.variables, self._inherited | asked.variables
        request = {
            "id": len(self._runs),
            "launch": launch_arguments(asked.planned_in, asked.port, asked.folder, asked.placement),
            "node": asked.placement.node if asked.placement else None,
            "port": asked.port,
            "spec": str(asked.planned_in / files.SPEC),
            "folder": str(asked.folder),
            "changes": {name: variables.get(name) for name, _ in first.items() ^ asked.variables.items()},
            "env": asked.late_variables,
        }
        self._runs.append(WarmRun(self, asked.folder))
        with contextlib.suppress(BrokenPipeError):  # the run will find that the server has died
            self._requests.write(json.dumps(request).encode() + b"\n")
        return self._runs[-1]

    def receive(self) -> None:
        *lines, self._unread = (self._unread + (self._replies.read() or b"")).split(b"\n")
        for reply in map(json.loads, lines):
            if "declined" in reply:
                self.read_at_import.update(reply["declined"])
                self.cuda_obstacle = reply["cuda_obstacle"]
                self._runs[reply["id"]].declined = True
            elif "id" in reply:
                run = self._runs[reply["id"]]
                self._ranks |= {pid: (run, rank) for rank, pid in enumerate(reply["pids"])}
                run.forked(reply["pids"], reply.get("error"))
            elif reply["pid"] in self._ranks:
                run, rank = self._ranks.pop(reply["pid"])
                run.exited(rank, reply["code"])

    def failed_before_cuda(self) -> bool:
        """Whether this server, which has ended, was for GPUs and never forked a rank. That counts as an obstacle."""
        if self.first_request.cuda and not any(run.pids for run in self._runs):
            self.cuda_obstacle = self.cuda_obstacle or f"the fork server ended with code {self._process.returncode}"
            return True
        return False

    def last_words(self) -> str:
        self._log.seek(0)
        return (
            f"{self._log.read().decode(errors='replace')}\nthe fork server ended with code {self._process.returncode}"
        )

    def kill_orphans(self) -> None:
        """Kills what ended ranks have left behind: every child of the subreaper but its first, the server."""
        if sys.platform != "linux" or not self.alive:
            return
        with contextlib.suppress(psutil.Error):
            subreaper = psutil.Process(self._process.pid)
            for _ in range(100):
                if not kill_living(sorted(subreaper.children(), key=_started_at)[1:]):
                    return
                time.sleep(0.01)

    def close(self) -> None:
        if self.alive:
            kill_tree(psutil.Process(self._process.pid))
        self._process.wait()
        for file in (self._requests, self._replies, self._log):
            file.close()
        if self.guest:
            self.guest.close()


class WarmRun:
    def __init__(self, server: ForkServer, folder: Path) -> None:
        self._server, self._folder = server, folder
        self.pids: list[int] = []
        self._exits: dict[int, int] = {}
        self._fails_at: float | None = None
        self.stopped = False
        self.declined = False  # by the server, so that nothing was started

    def _abandon(self, reason: str) -> None:
        self._fails_at = 0.0
        with contextlib.suppress(OSError):
            (self._folder / files.LAUNCHER_LOG).write_text(f"{reason}\n", encoding="utf-8")

    def forked(self, pids: list[int], error: str | None) -> None:
        self.pids = pids
        if self.stopped:
            self.stop()
        elif error:
            self._abandon(error)

    def exited(self, rank: int, code: int) -> None:
        if not self.stopped:
            self._exits[rank] = code
        if code and self._fails_at is None:
            self._fails_at = time.monotonic() + _GRACE

    def succeeded(self) -> bool | None:
        alive = self._server.alive
        self._server.receive()
        if self.declined or (not alive and self._server.failed_before_cuda()):
            self.declined = True
            return False
        if self.pids and len(self._exits) == len(self.pids):
            return self._fails_at is None
        if not alive:
            self._abandon(self._server.last_words())
        return False if self._fails_at is not None and time.monotonic() > self._fails_at else None

    def exits(self) -> dict[int, int]:
        return self._exits

    def stop(self) -> None:
        """Each rank leads a process group. Whatever has left its group is an orphan once the rank has ended."""
        self.stopped = True
        running = []
        for rank, pid in enumerate(self.pids):
            if rank not in self._exits:
                with contextlib.suppress(psutil.Error):
                    running.append(psutil.Process(pid))
                    running[-1].kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        psutil.wait_procs(running, timeout=5)
        self._server.kill_orphans()
