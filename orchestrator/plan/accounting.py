"""Moved to `orchestrator.memory.accounting`."""

from orchestrator.memory.accounting import Answer, Question

__all__ = ["Answer", "Question"]
