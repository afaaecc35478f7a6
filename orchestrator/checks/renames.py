"""Suggests a name map for two models whose tensors are the same but for their names."""

import os

from orchestrator.record.trace import TensorInfo


def suggest_rename(ours: dict[str, TensorInfo], theirs: dict[str, TensorInfo]) -> dict[str, str]:
    """Pairs the tensors that only one side has, in order, if their shapes agree."""
    lost, found = ([name for name in one if name not in other] for one, other in ((ours, theirs), (theirs, ours)))
    if [ours[name].shape for name in lost] != [theirs[name].shape for name in found]:
        return {}
    rename = {}
    for wanted, given in zip(lost, found, strict=True):
        new, old = wanted.split("."), given.split(".")
        # The shared end is left out, but for one part if nothing else would be left to replace.
        tail = min(len(os.path.commonprefix([new[::-1], old[::-1]])), len(old) - 1)  # noqa: RUF071
        rename[".".join(old[: len(old) - tail])] = ".".join(new[: len(new) - tail])
    return rename
