"""What a run asks of a SLURM cluster."""

import re
from dataclasses import dataclass

from orchestrator.config.schema import LauncherConfig
from orchestrator.errors import UsageError

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SET_BY_TWINRUN = ("array", "wrap", "wait", "nodes", "parsable")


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


def cpus_for(ranks: int, launcher: LauncherConfig) -> int:
    return ranks * (launcher.cpus_per_rank or launcher.threads)


def count_nodes(world_size: int, launcher: LauncherConfig) -> int:
    """accelerate needs the same number of ranks on every node."""
    most = launcher.ranks_per_node or launcher.gpus_per_node or 8
    return world_size // max(ranks for ranks in range(1, most + 1) if world_size % ranks == 0)


def job_shape(world_size: int, device: str, launcher: LauncherConfig) -> JobShape:
    nodes = count_nodes(world_size, launcher)
    ranks = world_size // nodes
    return JobShape(
        nodes, ranks, min(ranks, launcher.gpus_per_node or (ranks if device == "cuda" or launcher.gpu_type else 0))
    )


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
