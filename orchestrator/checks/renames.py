"""Suggests a name map for two models whose tensors are the same but for their names."""

import os

from orchestrator.record.renaming import renamed
from orchestrator.record.trace import TensorInfo


def _beginnings(given: str, wanted: str, kept: int) -> tuple[str, str]:
    """The two names without their shared end, but with at least `kept` parts of the given one."""
    old, new = given.split("."), wanted.split(".")
    tail = max(0, min(len(os.path.commonprefix([new[::-1], old[::-1]])), len(old) - kept))  # noqa: RUF071
    return ".".join(old[: len(old) - tail]), ".".join(new[: len(new) - tail])


def _from_the_start(wanted: dict[str, str]) -> dict[str, str]:
    """For each name, the shortest beginning that means the same in all the names that have it."""
    rename = {}
    for given in (name for name in wanted if wanted[name] != name):
        for kept in range(1, given.count(".") + 2):
            old, new = _beginnings(given, wanted[given], kept)
            others = (name for name in wanted if f"{name}.".startswith(f"{old}."))
            if all(renamed(name, {f"/{old}": new}) == wanted[name] for name in others):
                rename[f"/{old}"] = new
                break
    return rename


def _in_order(ours: dict[str, TensorInfo], theirs: dict[str, TensorInfo]) -> dict[str, str]:
    """Pairs the tensors that only one side has, or else all tensors, if their shapes agree in that order."""
    lost, found = ([name for name in one if name not in other] for one, other in ((ours, theirs), (theirs, ours)))
    for wanted, given in ((lost, found), (list(ours), list(theirs))):
        if given and [ours[name].shape for name in wanted] == [theirs[name].shape for name in given]:
            return dict(zip(given, wanted, strict=True))
    return {}


def suggest_rename(ours: dict[str, TensorInfo], theirs: dict[str, TensorInfo]) -> dict[str, str]:
    pairs = _in_order(ours, theirs)
    wanted = {name: name for name in theirs} | pairs
    rename = dict(_beginnings(given, name, 1) for given, name in pairs.items() if given != name)
    if all(renamed(given, rename) == name for given, name in wanted.items()):
        return rename
    return _from_the_start(wanted)
