"""Gets a model from the Hugging Face hub, or from its cache when the hub cannot be reached."""

import contextlib
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars

from orchestrator.errors import UsageError
from orchestrator.plan.inputs.weights import ENTRY_FILES, files_named_by


def _fetch(repository: str, revision: str | None, *patterns: str) -> Path:
    wanted = ["config.json", *patterns]
    ignored = ["*/*"]  # other formats of the same model
    return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns=ignored))


def _fetch_small_files(repository: str, revision: str | None) -> Path:
    with disable_progress_bars():
        try:
            return _fetch(repository, revision, "*.json", "*.txt", "*.model")
        except LocalEntryNotFoundError:  # a cache that transformers filled has only the files that transformers reads
            return _fetch(repository, revision, "tokenizer.json", "tokenizer_config.json")


def _fetch_weights(repository: str, snapshot: Path) -> None:
    """From the snapshot's own commit, since a branch may have moved on."""
    for name in ENTRY_FILES:
        entry = snapshot / name
        names = files_named_by(entry) if entry.is_file() else [name]
        if not all((snapshot / one).is_file() for one in names):
            is_download = entry.is_file() or not any((snapshot / other).is_file() for other in ENTRY_FILES)
            with contextlib.nullcontext() if is_download else disable_progress_bars():
                _fetch(repository, snapshot.name, *names)
        if entry.is_file():
            return


def _explain(error: Exception, repository: str, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return (
            f"model.path={repository} is a gated model. Accept its terms on its page at the Hugging Face hub, "
            "and then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, RevisionNotFoundError):
        return f"model.revision={revision}: {repository} has no such branch, tag or commit."
    if isinstance(error, LocalEntryNotFoundError):
        command = f"hf download {repository}" + (f" --revision {revision}" if revision else "")
        return (
            f"model.path={repository}: no such folder, the Hugging Face hub cannot be reached or HF_HUB_OFFLINE is "
            f"set, and its cache does not hold the whole model. Run `{command}` with a network, or give a folder."
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"model.path={repository}: no such folder, and the Hugging Face hub did not serve it ({reason}). "
        "Check the name, run `hf auth login` if the model is private, or download it and give its folder."
    )


def download(repository: str, revision: str | None, *, weights: bool, code: bool = False) -> Path:
    """The model's folder in the hub's cache. `weights` says whether they are needed now."""
    try:
        snapshot = _fetch_small_files(repository, revision)
        if code:
            _fetch(repository, snapshot.name, "*.py")
        if weights:
            _fetch_weights(repository, snapshot)
    except UsageError:
        raise
    except Exception as error:  # the hub client raises a different type for each of many causes
        raise UsageError(_explain(error, repository, revision)) from None
    return snapshot
