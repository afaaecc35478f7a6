"""Asks torch's compiler what it has done."""

import sys

from orchestrator.worker.patches import find


def _counters() -> dict[str, dict[str, int]]:
    return find("torch._dynamo.utils", "counters") if "torch._dynamo.utils" in sys.modules else {}


def graphs_compiled() -> int:
    return _counters().get("stats", {}).get("unique_graphs", 0)


def inductor_ran() -> bool:
    return any(name.startswith("fxgraph_cache") for name in _counters().get("inductor", ()))
