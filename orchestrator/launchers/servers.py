"""Keeps the fork servers of a launch or of a job, and chooses a pool of them for each run."""

import functools
import pkgutil
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from orchestrator.launchers.warm import ServerPool, WarmRequest, WarmRun
from orchestrator.plan.inputs.interpreter import Interpreter
from orchestrator.plan.spec import RunSpec

# The loader, Python, and compiled libraries read these as they start, some under names that they put together.
_READ_AT_START = re.compile(
    r"(LD|DYLD|GLIBC|MALLOC|LC|OMP|KMP|GOMP|MKL|DNNL|ONEDNN|OPENBLAS|GOTO|NPY|ATEN|C10|CAFFE2|FBGEMM|GLOG|KINETO"
    r"|NCCL|GLOO|NVIDIA|HF|TRANSFORMERS|ACCELERATE|DS|TOKENIZERS|RAYON|RUST|ARROW|OPENSSL)_.*"
    r"|(PYTHON|PYTORCH|TORCH|CUDA|CUBLAS|CUDNN|LANG|TMP|TEMP).*|TZ|HOME|PATH"
)
_CHOOSES_LIBRARIES = re.compile(r"PYTHON(PATH|HOME|USERBASE|NOUSERSITE|OPTIMIZE|WARNINGS)|LD_.*|ATEN_.*|MKL_(?!NUM).*")
_IDLE_POOLS = 2


@functools.lru_cache(maxsize=16)
def _shadows_a_library(home: Path, interpreter: Interpreter) -> bool:
    def modules(folder: Path) -> set[str]:
        return {found.name for found in pkgutil.iter_modules([str(folder)])}

    elsewhere = (modules(Path(entry)) for entry in interpreter.path if Path(entry).resolve() != home)
    return not modules(home).isdisjoint(set(sys.stdlib_module_names).union(*elsewhere))


def starts_warm(spec: RunSpec, asked: str | None) -> bool:
    """`asked` is the value of `launcher.start`. A run that must import only what it would alone starts cold."""
    if spec.list_imports or (spec.side.is_script and _shadows_a_library(Path(spec.program.folder), spec.interpreter)):
        return False
    return asked == "warm" or (asked is None and sys.platform == "linux")


def _may_serve(pool: ServerPool, request: WarmRequest) -> bool:
    """Whether nothing is known to stand against it. The servers have the last word."""
    first = pool.first_request
    if (first.executable, first.cuda, first.working_folder) != (
        request.executable,
        request.cuda,
        request.working_folder,
    ):
        return False
    differing = first.differing_variables(request)
    return not any(name in pool.read_at_import or _READ_AT_START.fullmatch(name) for name in differing)


class Servers:
    def __init__(self, environment: dict[str, str], modules: list[str], *, with_guest: bool = False) -> None:
        """`environment` is what every run inherits. `with_guest` asks for a process that has this one's torch."""
        self._environment, self._modules, self._with_guest = environment, modules, with_guest
        self._pools: list[ServerPool] = []  # the last that was used comes last
        self.guest: Connection | None = None
        self._cuda_obstacle: str | None = None

    @property
    def cuda_obstacle(self) -> str | None:
        """Why runs on GPUs have to start cold, once a server has found that they do."""
        found = (pool.cuda_obstacle for pool in self._pools)
        self._cuda_obstacle = self._cuda_obstacle or next(filter(None, found), None)
        return self._cuda_obstacle

    def _new_pool(self, request: WarmRequest) -> ServerPool:
        idle = [pool for pool in self._pools if pool.is_idle and (pool.ended or not pool.guest)]
        for pool in idle[:-_IDLE_POOLS]:
            self._pools.remove(pool)
            pool.close()
        same_torch = request.executable == sys.executable and not any(
            map(_CHOOSES_LIBRARIES.fullmatch, request.variables)
        )
        with_guest = self._with_guest and same_torch and self.guest is None
        pool = ServerPool(request, self._environment, self._modules, with_guest=with_guest)
        self.guest = self.guest or pool.guest
        return pool

    def start(self, request: WarmRequest) -> WarmRun:
        """A run that turns out to be `declined` has to be started again, and will then go another way."""
        pool = next((pool for pool in self._pools if not pool.ended and _may_serve(pool, request)), None)
        if pool:
            self._pools.remove(pool)
        else:
            pool = self._new_pool(request)
        self._pools.append(pool)
        return pool.start(request)

    def close(self) -> None:
        while self._pools:
            self._pools.pop().close()
