"""Reads a git repository, and writes nothing to it."""

import os
import subprocess
import tempfile
from pathlib import Path

_SUBMODULE = "160000"
# A hook or an alias may have set these, and they would name another repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_PLAIN_INDEX = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", "-c", "core.fsmonitor=false")


class GitError(Exception):
    """git's own last line."""


def git(repository: Path, *arguments: str, **variables: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name not in _LOCATIONS}
    done = subprocess.run(
        ["git", "--no-optional-locks", "-C", str(repository), *arguments],
        env=inherited | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return os.fsdecode(done.stdout).removesuffix("\n")


def git_paths(repository: Path, command: str, *arguments: str) -> list[str]:
    return list(filter(None, git(repository, command, "-z", *arguments).split("\0")))


def export(repository: Path, commit: str, target: Path) -> None:
    """Writes a commit's files into a folder, with those of the submodules that the repository has checked out."""
    with tempfile.TemporaryDirectory() as scratch:
        index = str(Path(scratch, "index"))
        for command in (("read-tree", "--no-recurse-submodules", commit), ("checkout-index", "--all")):
            git(repository, *_PLAIN_INDEX, f"--work-tree={target}", *command, GIT_INDEX_FILE=index)
    for entry in git_paths(repository, "ls-tree", "-r", commit):
        facts, _, path = entry.partition("\t")
        mode, _, pinned = facts.split()
        if mode == _SUBMODULE and (repository / path / ".git").exists():
            export(repository / path, pinned, target / path)
