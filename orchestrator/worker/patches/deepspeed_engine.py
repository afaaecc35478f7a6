"""Patches DeepSpeed only in a run that trains with it.

accelerate imports it wherever it is installed, and a release that twinrun cannot read must not stop other runs.
"""

import functools
from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches import around
from orchestrator.worker.patches.imports import when_imported


def when_engine_is_built(action: Callable[[], None]) -> None:
    """Calls `action` once, before the first engine is set up."""
    once = functools.cache(action)

    def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        once()
        original(*args, **kwargs)

    when_imported("deepspeed", lambda: around("deepspeed", "DeepSpeedEngine.__init__", build))
