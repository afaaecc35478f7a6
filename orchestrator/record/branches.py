"""What the launcher and a rank tell each other about noise runs that branch off after one set-up."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from orchestrator.record import files
from orchestrator.record.typed import from_json

# Each is a file in the folder of the plain repeat, whose rank does the set-up.
_OFFER = f"{files.SCRATCH}/branches.json"
DECLINED = f"{files.SCRATCH}/branches.declined"
BEGUN = f"{files.SCRATCH}/branches.begun"
# These are in the folder of a run that branches off.
AFTER_SET_UP = ".after_set_up"  # a copy of what the set-up wrote, while the branch is changing it
SECONDS = f"{files.SCRATCH}/branch.seconds"


@dataclass(frozen=True)
class Offer:
    """The launcher holds these runs back, until the rank has made them or has declined to."""

    folders: list[str]
    least_set_up: float  # seconds, below which the runs are better started afresh
    loss_digest: int  # the baseline's, which the plain repeat must reach too


def write_offer(folder: Path, offer: Offer) -> None:
    files.write_json(folder / _OFFER, dataclasses.asdict(offer))


def read_offer(folder: Path) -> Offer | None:
    path = folder / _OFFER
    return from_json(Offer, files.read_json(path)) if path.exists() else None
