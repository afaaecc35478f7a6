"""The fork server of warm starts: import once, then fork every rank of every run.

It reads one JSON request a line, and answers with the ranks' process ids and, later, their exit codes.
It never runs a training script itself, so no run can leave state for the next.
"""

import contextlib
import functools
import importlib.util
import json
import os
import select
import signal
import socket
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from orchestrator.record import files
from orchestrator.worker import hash_seeds
from orchestrator.worker.collector import uncollected
from orchestrator.worker.cuda_fork import cuda_obstacle, in_child
from orchestrator.worker.guest import serve_launcher
from orchestrator.worker.import_reads import ImportReads
from orchestrator.worker.shutdown import exit_now

# What a rank would import at start, or lazily inside its first step. The launcher's guest needs the first two.
_TORCH = ("torch", "torch.distributed.tensor")
_PRELOAD = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor.experimental._attention",
    "torch.distributed.tensor.experimental._context_parallel._sharding_rules",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.tensor.parallel",
    "torch.distributed._composable.replicate_with_fsdp",
    "accelerate.commands.launch",
    "torch._dynamo",
    "orchestrator.worker.attach",
    "orchestrator.worker.rank",
)


def _import(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # a rank that needs it will say so itself
            importlib.import_module(name)


def _without_cuda(names: list[str]) -> list[str]:
    """The modules that leave CUDA alone. DeepSpeed and torchao ask about the card, and transformers imports torchao."""
    left_out = ("deepspeed", "transformers") if importlib.util.find_spec("torchao") else ("deepspeed",)
    return [name for name in names if name.partition(".")[0] not in left_out]


def _set_variables(variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _with_variables(variables: dict[str, Any]) -> Iterator[None]:
    """A value of None takes its variable away."""
    before = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(before)


def _preload(settings: dict[str, Any], inherited: list[int]) -> ImportReads:
    reads, names, variables = ImportReads(), [*_PRELOAD, *settings["modules"]], {}
    if settings["cuda"]:
        # With this variable, torch can say whether there are GPUs without starting the driver.
        names, variables = _without_cuda(names), {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with uncollected(), _with_variables(variables):
        with reads.watching():
            _import(_TORCH)
        if settings["guest"] is not None:
            if os.fork() == 0:
                for descriptor in inherited:
                    os.close(descriptor)
                serve_launcher(settings["guest"])
            os.close(settings["guest"])
        with reads.watching():
            _import(names)
    return reads


def _reseed() -> None:
    """A fresh process draws its own seeds; inherited ones would make an unseeded script look repeatable."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _log_exception(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", encoding="utf-8") as file:
        traceback.print_exc(file=file)


def _become_rank(
    environment: dict[str, str], request: dict[str, Any], listener: socket.socket, inherited: list[int]
) -> NoReturn:
    code = 1
    try:
        from orchestrator.worker.rank import run_rank  # not at the top, where its imports would not be watched

        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in inherited:
            os.close(descriptor)
        os.environ.update(environment | request["env"])
        _reseed()
        code = run_rank(Path(request["spec"]), Path(request["folder"]), listener)
    except Exception:
        _log_exception(Path(request["folder"]) / files.rank_log(int(environment.get("RANK", 0))))
    finally:
        exit_now(code)


def _listen(request: dict[str, Any]) -> socket.socket:
    """The socket of the rendezvous store. Only the server that forks a run's first rank has one that listens."""
    if request["node"] or 0 not in request["seeds"]:
        return socket.socket()
    if request["node"] is None:
        return socket.create_server(("127.0.0.1", request["port"]))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", request["port"]), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", request["port"]))


def _start(request: dict[str, Any], inherited: list[int], *, cuda: bool) -> dict[str, Any]:
    from orchestrator.worker.patches.launch_environment import rank_environments

    pids = []
    request["seeds"] = dict(request["seeds"])  # by local rank, of the ranks that this server is to fork
    try:
        find_environments = functools.partial(rank_environments, request["launch"])
        environments = in_child(find_environments) if cuda else find_environments()  # accelerate may ask the cards
        with _listen(request) as listener:
            for local_rank, seed in request["seeds"].items():
                environment = environments[local_rank] | {hash_seeds.VARIABLE: seed}
                pids.append(os.fork() or _become_rank(environment, request, listener, inherited))
    except Exception:
        return {"id": request["id"], "pids": pids, "error": traceback.format_exc()}
    return {"id": request["id"], "pids": pids}


class _Server:
    def __init__(self, reads: ImportReads, inherited: list[int], *, cuda: bool) -> None:
        self._reads, self._inherited, self._cuda = reads, inherited, cuda

    @functools.cached_property
    def _cuda_obstacle(self) -> str | None:
        return cuda_obstacle() if self._cuda else None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        read = [name for name in request["changes"] if self._reads.may_include(name)]
        with _with_variables(request["changes"] | request["env"]):
            if self._cuda_obstacle or read:
                return {"id": request["id"], "declined": read, "cuda_obstacle": self._cuda_obstacle}
            return _start(request, self._inherited, cuda=self._cuda)


def _report_exits(replies: IO[str]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            print(json.dumps({"pid": ended[0], "code": os.waitstatus_to_exitcode(ended[1])}), file=replies, flush=True)


def serve(arguments: str) -> int:
    settings = json.loads(arguments)
    requests, replies = os.dup(0), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    reads = _preload(settings, [requests, replies.fileno()])
    # A rank runs the libraries' exit handlers, but leaves alone what the imports made, which all ranks share.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    server = _Server(reads, [requests, replies.fileno(), woken, wake], cuda=settings["cuda"])
    unread = b""
    while True:
        ready = select.select([requests, woken], [], [])[0]
        if woken in ready:
            os.read(woken, 4096)
            _report_exits(replies)
        if requests in ready:
            if not (received := os.read(requests, 65536)):
                os._exit(0)
            *lines, unread = (unread + received).split(b"\n")
            for line in lines:
                print(json.dumps(server.answer(json.loads(line))), file=replies, flush=True)
