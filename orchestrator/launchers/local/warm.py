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
from collections.abc import Iterable

import psutil

from orchestrator import paths
from orchestrator.launchers import Job
from orchestrator.launchers.reaper import kill_living, kill_tree, under_subreaper
from orchestrator.plan.command import launch_arguments
from orchestrator.record import files

_GRACE = 0.3  # seconds for the other ranks to report, once one has failed
_FORK_HOOK = "orchestrator.worker.fork_hook"


def _started_at(process: psutil.Process) -> float:
    """When it started; for one that has just ended, later than any other."""
    try:
        return process.create_time()
    except psutil.Error:
        return math.inf


class ForkServer:
    """Serves one interpreter and one environment, because libraries read variables as they are imported."""

    def __init__(self, executable: str, environment: dict[str, str], modules: Iterable[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            under_subreaper([executable, str(paths.WORKER_ENTRY), "--serve", *modules, _FORK_HOOK]),
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        os.set_blocking(self._replies.fileno(), False)
        self._unread = b""
        self._runs: list[WarmRun] = []
        self._ranks: dict[int, tuple[WarmRun, int]] = {}

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, job: Job, variables: dict[str, str], port: int) -> "WarmRun":
        request = {
            "id": len(self._runs),
            "launch": launch_arguments(job.folder, port),
            "port": port,
            "spec": str(job.folder / files.SPEC),
            "folder": str(job.folder),
            "env": variables | job.variables,
        }
        self._runs.append(WarmRun(self, job))
        with contextlib.suppress(BrokenPipeError):  # the run will find that the server has died
            self._requests.write(json.dumps(request).encode() + b"\n")
        return self._runs[-1]

    def receive(self) -> None:
        *lines, self._unread = (self._unread + (self._replies.read() or b"")).split(b"\n")
        for reply in map(json.loads, lines):
            if "id" in reply:
                run = self._runs[reply["id"]]
                self._ranks |= {pid: (run, rank) for rank, pid in enumerate(reply["pids"])}
                run.forked(reply["pids"], reply.get("error"))
            elif reply["pid"] in self._ranks:
                run, rank = self._ranks.pop(reply["pid"])
                run.exited(rank, reply["code"])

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


class WarmRun:
    def __init__(self, server: ForkServer, job: Job) -> None:
        self._server, self._job = server, job
        self._pids: list[int] = []
        self._exits: dict[int, int] = {}
        self._fails_at: float | None = None
        self._stopped = False

    def _abandon(self, reason: str) -> None:
        self._fails_at = 0.0
        with contextlib.suppress(OSError):
            (self._job.folder / files.LAUNCHER_LOG).write_text(reason, encoding="utf-8")

    def forked(self, pids: list[int], error: str | None) -> None:
        self._pids = pids
        if self._stopped:
            self.stop()
        elif error:
            self._abandon(error)

    def exited(self, rank: int, code: int) -> None:
        if not self._stopped:
            self._exits[rank] = code
        if code and self._fails_at is None:
            self._fails_at = time.monotonic() + _GRACE

    def succeeded(self) -> bool | None:
        alive = self._server.alive
        self._server.receive()
        if self._pids and len(self._exits) == len(self._pids):
            return self._fails_at is None
        if not alive:
            self._abandon(self._server.last_words())
        return False if self._fails_at is not None and time.monotonic() > self._fails_at else None

    def exits(self) -> dict[int, int]:
        return self._exits

    def stop(self) -> None:
        """Each rank leads a process group. Whatever has left its group is an orphan once the rank has ended."""
        self._stopped = True
        running = []
        for rank, pid in enumerate(self._pids):
            if rank not in self._exits:
                with contextlib.suppress(psutil.Error):
                    running.append(psutil.Process(pid))
                    running[-1].kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        psutil.wait_procs(running, timeout=5)
        self._server.kill_orphans()
