"""The section on DeepSpeed in a user's own accelerate config, and the file that it may name."""

import json
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.textfile import read_text

FILE_KEY = "deepspeed_config_file"
_DEFAULT_STAGE = 2  # accelerate's
# Which hosts a run is started on is the launcher's to say.
_PLACEMENT = ("deepspeed_hostfile", "deepspeed_exclusion_filter", "deepspeed_inclusion_filter")


def _read_file(given: Any, name: str) -> dict[str, Any]:
    """accelerate looks for it in the working folder. It is also found beside the config that names it."""
    path = Path(str(given)).expanduser()
    found = next((place for place in (path, Path(name).parent / path) if place.is_file()), None)
    if found is None:
        raise UsageError(f"{name}: {FILE_KEY} names {given}, and there is no such file.")
    try:
        content = json.loads(read_text(found))
    except ValueError as error:
        raise UsageError(f"{found}, the {FILE_KEY} of {name}, is not valid JSON: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("zero_optimization"), dict):
        raise UsageError(
            f"{found}, the {FILE_KEY} of {name}, has no section zero_optimization, which accelerate needs."
        )
    return content


def read_section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The section, with the file's content in place of its name, so that a run has its own copy of it."""
    section = {key: value for key, value in (config.get("deepspeed_config") or {}).items() if key not in _PLACEMENT}
    if section.get(FILE_KEY) in (None, "none"):
        return {key: value for key, value in section.items() if key != FILE_KEY}
    if config["mixed_precision"] != "no":
        raise UsageError(f"{name}: accelerate refuses mixed_precision beside {FILE_KEY}. Set it in that file.")
    return section | {FILE_KEY: _read_file(section[FILE_KEY], name)}


def named_file(config: dict[str, Any]) -> dict[str, Any] | None:
    """The content of DeepSpeed's own file, if this config, as it was read, names one."""
    return config.get("deepspeed_config", {}).get(FILE_KEY)


def zero_stage(config: dict[str, Any], name: str) -> Any:
    """0 to 3, or None without DeepSpeed."""
    if config["distributed_type"] != "DEEPSPEED":
        return None
    content = named_file(config)
    stage = content["zero_optimization"].get("stage", 0) if content else config["deepspeed_config"].get("zero_stage")
    if stage in (None, "auto"):
        return _DEFAULT_STAGE
    if type(stage) is not int or stage not in range(4):
        raise UsageError(f"{name}: the ZeRO stage should be 0, 1, 2 or 3, not {stage!r}.")
    return stage


def precision_in_file(config: dict[str, Any]) -> str | None:
    content = named_file(config) or {}
    for precision in ("bf16", "fp16"):
        if isinstance(section := content.get(precision), dict) and section.get("enabled") is True:
            return precision
    return None
