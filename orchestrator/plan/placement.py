"""What a plan needs to know of the place where its runs will be made."""

from typing import Literal, Protocol

from orchestrator.config.schema import Estimating
from orchestrator.plan.inputs.reader import Inputs
from orchestrator.plan.layout import segments
from orchestrator.plan.spec import Device, RunSpec


class Refusal(Exception):
    def __init__(self, verdict: Literal["skipped", "error"], reason: str) -> None:
        self.verdict, self.reason = verdict, reason


def world_sizes(sides: list[Inputs]) -> set[int]:
    """The numbers of ranks that a pair's runs have. A side may change its own when it resumes."""
    return {side.parallelism.world_size for inputs in sides for side, _ in segments(inputs.side)}


class Placement(Protocol):
    """The part of a launcher that the plan asks."""

    @property
    def queues(self) -> bool:
        """Whether each round of runs waits in a queue, so that runs which may be needed are better made at once."""

    def choose_device(self, asked: Device | Literal["auto"], sides: list[Inputs]) -> tuple[Device, str]:
        """The device of both sides, and a line that says why. Raises `Refusal` if there is none for them."""

    def nodes(self, world_size: int, device: Device) -> int:
        """The number of machines that a run of this many ranks is spread over."""

    def misfit(self, baseline: RunSpec, candidate: RunSpec, settings: Estimating) -> str | None:
        """Why the pair cannot fit in memory, with one that would; None if it may fit."""
