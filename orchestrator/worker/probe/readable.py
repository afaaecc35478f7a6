"""Stops a run whose model is sharded in a way that the probe would misread."""

from orchestrator.record.observed import CANNOT_READ
from orchestrator.worker.adapters import ADAPTERS
from orchestrator.worker.model_view import ModelView
from orchestrator.worker.observer import Observer


class UnreadableSharding(BaseException):
    """`except Exception` in a script lets it through."""


class Readable(Observer):
    def model_found(self, model: ModelView) -> None:
        for adapter in ADAPTERS:
            if sharding := adapter.unreadable(model.root):
                raise UnreadableSharding(f"the model uses {sharding}, {CANNOT_READ}")
