"""Watches torch's context parallelism, on any device, without changing it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.worker.patches import around, exists, find

MODULE = "torch.distributed.tensor.experimental._context_parallel._attention"


@dataclass(frozen=True)
class SequenceShard:
    positions: torch.Tensor  # which positions of each row this rank holds
    ranks: list[int]  # the ranks that share these rows


def watch(on_split: Callable[[SequenceShard], None], on_ring: Callable[[int, str], None]) -> None:
    """`on_ring` gets the size of the ring and how keys and values travel around it."""
    if not exists(MODULE):  # cp is refused on such a torch when the run is planned
        return

    def split(
        original: Callable[..., Any], mesh: Any, buffers: Any, buffer_seq_dims: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(buffers[0], torch.Tensor):
            whole = torch.arange(buffers[0].shape[buffer_seq_dims[0]], device=buffers[0].device)
            on_split(SequenceShard(original(mesh, [whole], [0], *args, **kwargs)[0], mesh.mesh.tolist()))
        return original(mesh, buffers, buffer_seq_dims, *args, **kwargs)

    def ring(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        on_ring(group.size(), find(MODULE, "_cp_options.rotate_method.name").replace("_", "").lower())
        return original(group, *args, **kwargs)

    around(MODULE, "_context_parallel_buffers", split)
    around(MODULE, "_templated_ring_attention", ring)
