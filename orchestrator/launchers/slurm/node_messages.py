"""What a node tells its head. It goes through srun's log, which a slow shared disk cannot hold back."""

import json
import re

from orchestrator.record import files
from orchestrator.record.run import Fault, FaultKind

DONE = "twinrun-done"
_REFUSAL = "twinrun-refusal: "
_EXITS = "twinrun-exits: "


def refusal(kind: FaultKind, message: str) -> str:
    return f"{_REFUSAL}{json.dumps([kind, message])}"


def refusal_in(log: str) -> Fault | None:
    """Why a node did not start its ranks, if one says so in this log."""
    if found := re.search(rf'{_REFUSAL}(\[".*"\])', log):
        kind, message = json.loads(found[1])
        return Fault(kind, message, files.LAUNCHER_LOG)
    return None


def exits(codes: dict[int, int]) -> str:
    return f"{_EXITS}{json.dumps(codes)}"


def exits_in(log: str) -> dict[int, int]:
    """The exit codes of the ranks that started warm and ended by themselves, the earliest first."""
    by_node = map(json.loads, re.findall(rf"{_EXITS}(\{{.*?\}})", log))
    return {int(rank): code for codes in by_node for rank, code in codes.items()}
