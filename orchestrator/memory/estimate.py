"""What an accounting answers with. All figures are bytes on one device."""

from dataclasses import dataclass

KINDS = ("weights", "gradients", "optimizer", "activations", "logits", "communication")


@dataclass(frozen=True)
class Module:
    """One of `count` alike. Its activations are what it keeps for backward from one micro-batch."""

    name: str
    count: int
    parameters: int  # on this device, before any sharding over data-parallel ranks
    weights: int
    gradients: int
    optimizer: int
    activations: int


@dataclass(frozen=True)
class Stage:
    at_peak: dict[str, int]  # by kind
    when: str
    modules: tuple[Module, ...]
    micro_batches_in_flight: float = 1

    @property
    def total(self) -> int:
        return sum(self.at_peak.values())


@dataclass(frozen=True)
class Estimate:
    stages: tuple[Stage, ...]

    @property
    def peak(self) -> int:
        return max(stage.total for stage in self.stages)
