"""The keys under `checkpoint`."""

from orchestrator.config.options.option import ByCheck, Level, Option
from orchestrator.config.side import Side


def _level_of_resuming(baseline: Side, candidate: Side) -> Level:
    """DDP lays its buckets out anew after a process's first step, which reorders a sum of three or more."""
    return "rounding" if candidate.is_script and candidate.parallelism.dp_replicate > 2 else "exact"


OPTIONS = [
    Option("checkpoint.at", ByCheck("checkpoint"), level=_level_of_resuming),
    Option("checkpoint.saved_by", ByCheck("checkpoint")),
    Option("checkpoint.audit", ByCheck("state_dict"), level="exact", recipes=("loop",)),
]
