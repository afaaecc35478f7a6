"""Moved to `orchestrator.memory.search`."""

from orchestrator.memory.search import Found

__all__ = ["Found"]
