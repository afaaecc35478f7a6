"""Writes a rank's output to its log, with secrets hidden and the size capped.

The writer is a process of its own, so nothing is lost when a rank crashes, or holds the interpreter's lock.
"""

import atexit
import contextlib
import faulthandler
import functools
import io
import os
import select
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from orchestrator.secrets import Secrets, StreamMask

MAX_BYTES = 32 * 2**20
_READ = 2**16
_LAST_WORDS = 10.0  # seconds that an ending rank waits for its output to be written


class CappedLog:
    """A file that drops its middle whenever it is full. It keeps a quarter of its cap at each end."""

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._max_bytes, self._kept = max_bytes, max_bytes // 4
        self._size = self._received = os.fstat(self._descriptor).st_size

    def _drop_middle(self) -> None:
        end = os.pread(self._descriptor, self._kept, self._size - self._kept)
        dropped = self._received - 2 * self._kept
        notice = f"\n[twinrun dropped {dropped:,} bytes here, to keep this log under {self._max_bytes:,}]\n"
        os.ftruncate(self._descriptor, self._kept)
        self._size = self._kept
        self._size += os.write(self._descriptor, notice.encode() + end)

    def write(self, content: bytes) -> None:
        """`content` is at most a quarter of the cap."""
        if self._size + len(content) > self._max_bytes:
            self._drop_middle()
        self._received += len(content)
        self._size += os.write(self._descriptor, content)


def _copy(source: int, control: socket.socket, log: CappedLog, mask: StreamMask) -> None:
    """Copies until the last process has closed its output. A request on `control` is answered once none is waiting."""
    watched = [source, control.fileno()]
    while True:
        if source not in select.select(watched, [], [])[0]:
            watched.remove(control.fileno())
            control.close()
            continue
        piece = os.read(source, _READ)
        with contextlib.suppress(OSError):  # a full disk must not leave the rank blocked on its pipe
            log.write(mask.feed(piece))
        if not piece:
            return


def _become_writer(source: int, control: socket.socket, path: Path) -> NoReturn:
    try:
        for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(stop, signal.SIG_IGN)  # what a rank says as it is stopped belongs in its log
        inherited = {int(entry.name) for entry in Path("/dev/fd").iterdir()}
        for descriptor in inherited - {source, control.fileno()}:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        _copy(source, control, CappedLog(path), Secrets().stream())
    finally:
        os._exit(0)


def _wait_until_written(control: socket.socket, rank_process: int) -> None:
    if os.getpid() != rank_process:
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed or replaced it
            stream.flush()
    with contextlib.suppress(OSError):
        control.settimeout(_LAST_WORDS)
        control.shutdown(socket.SHUT_WR)
        control.recv(1)


def _reopen(name: str, descriptor: int) -> None:
    """The old stream remembers that its file could seek, which would break a script that wraps it anew."""
    old = getattr(sys, name)
    raw = io.FileIO(descriptor, "w", closefd=False)
    raw.name = old.name
    stream = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
    vars(stream)["mode"] = "w"
    setattr(sys, name, stream)
    setattr(sys, f"__{name}__", stream)


def redirect_output(path: Path) -> None:
    """Sends all that this process and its children print to the log."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    source, sink = os.pipe()
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        _become_writer(source, theirs, path)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        os.dup2(sink, descriptor)
        _reopen(name, descriptor)
    os.close(source)
    os.close(sink)
    theirs.close()
    faulthandler.enable()
    atexit.register(functools.partial(_wait_until_written, ours, os.getpid()))
