"""What a run asks of a SLURM cluster."""

import math
import os
import re
from dataclasses import dataclass

from orchestrator.config.schema import LauncherConfig
from orchestrator.errors import UsageError
from orchestrator.memory.footprint import host_memory, least_memory
from orchestrator.plan.spec import RunSpec

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SET_BY_TWINRUN = ("array", "wrap", "wait", "nodes", "parsable")
_HEADROOM = 1.5  # over the estimate, which counts tensors and little else
_UNKNOWN_RANK = 4 * 2**30  # for a rank that the estimate does not cover, such as a script's
_LAUNCHERS = 2 * 2**30  # the head, the node, and `accelerate launch`, which imports torch


@dataclass(frozen=True, order=True)
class JobShape:
    nodes: int
    ranks: int  # on each node, as are the GPUs
    gpus: int


def sbatch_options(given: dict[str, object]) -> dict[str, object]:
    return {key.removeprefix("--").replace("_", "-"): value for key, value in given.items()}


def gpus_in_sbatch_options(launcher: LauncherConfig) -> bool:
    options = sbatch_options(launcher.sbatch)
    return any(key.startswith("gpus") and value for key, value in options.items()) or "gpu" in str(options.get("gres"))


def asks_for_gpus(launcher: LauncherConfig) -> bool:
    return bool(launcher.gpus_per_node or launcher.gpu_type) or gpus_in_sbatch_options(launcher)


def cpus_for(shape: JobShape, launcher: LauncherConfig) -> int:
    """The CPUs on each node. A rank on a GPU gets one more than its threads, for CUDA's and NCCL's own."""
    default = launcher.threads + 1 if shape.gpus else launcher.threads
    return shape.ranks * (launcher.cpus_per_rank or default)


def memory_for(spec: RunSpec) -> int:
    """The MiB that a run should have on each of its nodes, in whole GiB."""
    ranks = _HEADROOM * host_memory(spec)
    if least_memory(spec) is None:
        ranks = max(ranks, spec.world_size * _UNKNOWN_RANK)
    return 1024 * math.ceil((ranks / spec.nodes + _LAUNCHERS) / 2**30)


def asks_for_memory(launcher: LauncherConfig) -> bool:
    """Whether the user has said anything of memory, in a key or in a variable that sbatch reads."""
    options = sbatch_options(launcher.sbatch).keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}
    variables = os.environ.keys() & {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}
    return bool(launcher.mem or options or variables)


def cluster_of(launcher: LauncherConfig) -> str | None:
    """The cluster that jobs go to, where that is not simply this one."""
    options = sbatch_options(launcher.sbatch)
    variable = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    name = options.get("clusters") or options.get("cluster") or variable
    return str(name) if name else None


def check_one_cluster(launcher: LauncherConfig) -> None:
    if sbatch_options(launcher.controller).keys() & {"cluster", "clusters"}:
        raise UsageError("A controller runs on the cluster of its jobs. Set launcher.sbatch.clusters.")
    if (cluster := cluster_of(launcher)) and ("," in cluster or cluster == "all"):
        raise UsageError(
            f"The jobs would go to any of the clusters {cluster}, and a launch can follow only one. "
            "Name it: launcher.sbatch.clusters=NAME."
        )


def count_nodes(world_size: int, launcher: LauncherConfig) -> int:
    """accelerate needs the same number of ranks on every node."""
    most = launcher.ranks_per_node or launcher.gpus_per_node or 8
    return world_size // max(ranks for ranks in range(1, most + 1) if world_size % ranks == 0)


def job_shape(world_size: int, device: str, launcher: LauncherConfig) -> JobShape:
    nodes = count_nodes(world_size, launcher)
    ranks = world_size // nodes
    if launcher.gpus_per_node:
        return JobShape(nodes, ranks, min(ranks, launcher.gpus_per_node))
    return JobShape(nodes, ranks, ranks if device == "cuda" or launcher.gpu_type else 0)


def hours(time: object) -> float | None:
    """Reads sbatch's forms: minutes, minutes:seconds, hours:minutes:seconds, and days-hours[:minutes[:seconds]]."""
    if not (found := _TIME.fullmatch(str(time))):
        return None
    days, *parts = found.groups()
    numbers = [int(part) for part in parts if part is not None]
    units = (1, 1 / 60, 1 / 3600) if days or len(numbers) == 3 else (1 / 60, 1 / 3600)
    return 24 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def check_settings(launcher: LauncherConfig) -> None:
    if launcher.start == "warm":
        raise UsageError("launcher.start=warm is for launcher=local.")
    if launcher.time is not None and hours(launcher.time) is None:
        raise UsageError(f"launcher.time={launcher.time}: give minutes, or hours:minutes:seconds.")
    if launcher.in_allocation and (launcher.detach or launcher.pack):
        raise UsageError("launcher.in_allocation submits nothing, so it cannot take launcher.detach or launcher.pack.")
    if 0 < (launcher.gpus_per_node or 0) < (launcher.ranks_per_node or 0):
        raise UsageError("launcher.ranks_per_node is above launcher.gpus_per_node, and each rank needs a GPU.")
    named = {key: getattr(launcher, key) for key in ("partition", "account", "qos", "constraint", "mem", "gpu_type")}
    for key, value in (
        *named.items(),
        *sbatch_options(launcher.sbatch).items(),
        *sbatch_options(launcher.controller).items(),
    ):
        if (
            not re.fullmatch(r"[a-z][\w-]*", key)
            or isinstance(value, dict | list)
            or re.search(r"[\n\r\0]", str(value))
        ):
            raise UsageError(f"The sbatch option {key!r} should have a long name and one value on one line.")
        if key in _SET_BY_TWINRUN and value is not None:
            raise UsageError(
                f"The sbatch option {key} is twinrun's own to set. See launcher.ranks_per_node and max_jobs."
            )
