"""Takes low precision out of DeepSpeed's config, for the fp32 twin."""

from collections.abc import Callable
from typing import Any

from orchestrator.worker.patches import around
from orchestrator.worker.patches.imports import when_imported

_PRECISION_KEYS = ("bf16", "bfloat16", "fp16", "amp", "torch_autocast", "data_types", "communication_data_type")


def _without_low_precision(original: Callable[..., None], config: Any, given: dict[str, Any]) -> None:
    original(config, {key: value for key, value in given.items() if key not in _PRECISION_KEYS})


def install() -> None:
    method = "DeepSpeedConfig._initialize_params"
    when_imported("deepspeed", lambda: around("deepspeed.runtime.config", method, _without_low_precision))
