"""Keeps the Trainer and accelerate from reporting to experiment trackers."""

from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches import around
from orchestrator.worker.patches.imports import when_imported


def _report_to_none(original: Callable[..., None], arguments: Any) -> None:
    arguments.report_to = "none"
    original(arguments)


def turn_off() -> None:
    arguments = "transformers.training_args"
    when_imported(arguments, lambda: around(arguments, "TrainingArguments.__post_init__", _report_to_none))
    when_imported("accelerate", lambda: around("accelerate.accelerator", "filter_trackers", lambda *_, **__: []))
