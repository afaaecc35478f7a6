"""Guards a checkpoint folder: it is never saved over, and never loaded unless it is whole and ours."""

import json
from pathlib import Path
from typing import Any

from job import barrier, rank

_SEAL = "seal.json"


class CheckpointError(Exception):
    pass


def _owner(settings: dict[str, Any], step: int) -> dict[str, Any]:
    side = settings["side"]
    return {
        "recipe": side["recipe"]["name"],
        "model": settings["model"]["config"],
        "optimizer": side["train"]["optimizer"],
        "step": step,
    }


def refuse_to_save_over(folder: Path) -> None:
    """Every rank calls this before any writes."""
    if folder.exists() and any(folder.iterdir()):
        raise CheckpointError(f"{folder} is not empty, and is never saved over.")
    barrier()


def seal(folder: Path, settings: dict[str, Any]) -> None:
    barrier()
    if rank() == 0:
        sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
        (folder / _SEAL).write_text(json.dumps({**_owner(settings, settings["last_step"]), "sizes": sizes}))


def verify(folder: Path, settings: dict[str, Any]) -> None:
    if not folder.is_dir():
        raise CheckpointError(f"The checkpoint {folder} is missing.")
    try:
        found = json.loads((folder / _SEAL).read_text())
    except (OSError, ValueError):
        raise CheckpointError(f"The checkpoint {folder} is partial: its save did not finish.") from None
    for key, value in _owner(settings, settings["first_step"] - 1).items():
        if found.get(key) != value:
            raise CheckpointError(f"The checkpoint {folder} is foreign: it was saved with another {key}.")
    for name, size in found["sizes"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise CheckpointError(f"The checkpoint {folder} is partial: {name} is missing or cut short.")
