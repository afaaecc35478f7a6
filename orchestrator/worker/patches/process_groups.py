"""Reads the timeouts that the process groups really have."""

import torch
import torch.distributed as dist

from orchestrator.worker.patches import find


def group_timeouts(device: torch.device) -> list[float]:
    """The distinct timeouts, in seconds, of all the groups that serve this device."""
    groups = find("torch.distributed.distributed_c10d", "_world.pg_map") if dist.is_initialized() else ()
    options = (
        getattr(group._get_backend(device), "options", None)
        for group in groups
        if device.type in {own.type for own in group._device_types}
    )
    return sorted({found._timeout.total_seconds() for found in options if found})
