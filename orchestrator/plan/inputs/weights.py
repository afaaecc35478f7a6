"""Which files of a model's folder hold its weights."""

import json
from pathlib import Path

from orchestrator.errors import UsageError

# In the order in which transformers looks for them. An index names the shards.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{index} is damaged: it should be JSON with a weight_map. Download it again.") from None


def files_named_by(entry: Path) -> list[str]:
    """The names of the weight files that this entry file stands for."""
    return _shards(entry) if entry.suffix == ".json" else [entry.name]


def is_weightless(folder: Path) -> bool:
    return not any(any(folder.glob(pattern)) for pattern in ("*.safetensors*", "*.bin*", "*.pt", "*.pth"))


def check_weights(folder: Path, path: str) -> None:
    """`path` is the model as the user named it."""
    entry = next((folder / name for name in ENTRY_FILES if (folder / name).is_file()), None)
    if entry is None:
        raise UsageError(f"model.path={path}: there are no weights in it ({', '.join(ENTRY_FILES)}).")
    for name in files_named_by(entry):
        if not (folder / name).is_file():
            raise UsageError(f"model.path={path}: {entry.name} names {name}, which is missing. Download it again.")
