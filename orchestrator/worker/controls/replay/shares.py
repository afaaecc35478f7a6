"""Which rows of a global batch are a rank's."""

from dataclasses import dataclass

from orchestrator.record.spec import RecordedSpec
from orchestrator.worker.seat import Seat


@dataclass
class Share:
    spec: RecordedSpec
    seat: Seat
    _world_size: int = 1  # the largest that was seen, since a script leaves its group before it ends

    @property
    def _replica(self) -> int:
        """How many neighbours read the same rows, as those of tp and cp do."""
        layout = self.spec.side.parallelism
        return self.spec.world_size // (layout.data_ranks * layout.pp)

    @property
    def data_ranks(self) -> int:
        """Ranks that a script started unasked are taken to split the data."""
        self._world_size = max(self._world_size, self.seat.world_size)
        if self._world_size > self.spec.world_size:
            return self._world_size
        return self.spec.side.parallelism.data_ranks

    @property
    def data_rank(self) -> int:
        return self.seat.rank // self._replica % self.data_ranks

    @property
    def writes(self) -> bool:
        """Whether this is the first of the ranks that read these rows."""
        return self.seat.rank == self.data_rank * self._replica
