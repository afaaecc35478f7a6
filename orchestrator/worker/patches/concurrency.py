"""Sees a script about to start threads or data workers, after which its process cannot be forked safely."""

from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches import around
from orchestrator.worker.patches.process_groups import around_group_function


def watch(before_start: Callable[[], None]) -> None:
    def starting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before_start()
        return original(*args, **kwargs)

    around("threading", "Thread.start", starting)
    around("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter.__init__", starting)
    around_group_function("init_process_group", starting)
