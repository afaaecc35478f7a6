"""Console output that the user's own regular expression reads."""

import re
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs.console import without_colours
from orchestrator.logs.loss_log import Log, to_step
from orchestrator.logs.repeats import settle, settle_norms

_GROUPS = ("step", "loss", "grad_norm")
EXAMPLE = r"--pattern 'it (?P<step>\d+) nll (?P<loss>\S+)'"


def _compile(pattern: str) -> tuple[re.Pattern[str], dict[str, int]]:
    """The expression, and the number of the group that holds each quantity."""
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(f"--pattern is not a regular expression: {error}.") from None
    groups = dict(compiled.groupindex)
    if not groups and compiled.groups in (1, 2):
        groups = {"loss": 1} if compiled.groups == 1 else {"step": 1, "loss": 2}
    if "loss" not in groups or groups.keys() - set(_GROUPS):
        raise UsageError(f"--pattern needs a group named loss, and may have step and grad_norm, as in {EXAMPLE}.")
    return compiled, groups


def read_by_pattern(path: Path, text: str, pattern: str) -> Log:
    compiled, groups = _compile(pattern)
    matches = filter(None, map(compiled.search, without_colours(text).split("\n")))
    found = [match for match in matches if match[groups["loss"]]]
    if not found:
        raise UsageError(f"No line of {path} matches --pattern '{pattern}'.")
    has_steps = "step" in groups
    steps = [to_step(path, match[groups["step"]]) for match in found] if has_steps else range(1, len(found) + 1)
    loss, notes = settle(path, steps, [match[groups["loss"]] for match in found])
    norms = [match[groups["grad_norm"]] for match in found] if "grad_norm" in groups else []
    grad_norm = settle_norms(path, steps, norms)
    return Log(path, "lines that match --pattern", "loss", loss, grad_norm, has_steps=has_steps, notes=notes)
