"""Moved to `orchestrator.memory.footprint`."""

from orchestrator.memory.footprint import estimate_run, rank_memory

__all__ = ["estimate_run", "rank_memory"]
