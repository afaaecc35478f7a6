"""The `bisect` commands that lead from a pair's last good night to the night on which it fails."""

import shlex
from collections.abc import Iterator

from packaging.version import InvalidVersion, Version

from orchestrator.engine.result import PairResult, Result
from orchestrator.plan.spec import Pair

_LIKELIEST = ("transformers", "accelerate", "deepspeed", "torchao", "peft", "lightning", "torch")
_MOST = 3
_NOT_OF_TRAINING = ("step_time", "peak_memory", "golden")


def _is_upgrade(then: str, now: str) -> bool:
    try:
        return Version(then) < Version(now)
    except InvalidVersion:  # a commit, a digest, or the versions of two environments
        return False


def _ranges(then: dict[str, str], now: dict[str, str], repositories: dict[str, str]) -> Iterator[list[str]]:
    """The flags for each repository that has moved, and then for each package that was upgraded."""
    for name, folder in repositories.items():
        good, bad = (code.get(name, "").partition(" with edits")[0] for code in (then, now))
        if good and bad and good != bad and "," not in good + bad:
            yield ["--repo", folder, "--good", good, "--bad", bad]
    packages = [name for name in now if " " not in name and name != "python"]
    upgraded = [name for name in packages if _is_upgrade(then.get(name, ""), now[name])]
    for name in [name for name in _LIKELIEST if name in upgraded] or upgraded:
        yield ["--package", name, "--good", then[name], "--bad", now[name]]


def bisect_commands(result: Result, pair: PairResult, last_good_code: dict[str, str]) -> list[str]:
    failed = {check.name for check in pair.judgement.checks if check.verdict == "fail"}
    if not isinstance(pair.point, Pair) or pair.state != "fail":
        return []
    sides_differ = bool(failed.difference(_NOT_OF_TRAINING)) or not failed
    if not sides_differ and "golden" not in failed:
        return []
    overrides = [
        line for line in pair.point.overrides if not line.startswith(("golden.", "launcher.detach=", "cache="))
    ]
    if result.plan.launcher.detach:  # a preset may have set it
        overrides.append("launcher.detach=false")
    metadata, mode = result.plan.metadata, [] if sides_differ else ["--baseline-only"]
    ranges = list(_ranges(last_good_code, metadata.code, metadata.repositories))[:_MOST]
    return [shlex.join([*result.plan.program, "bisect", *flags, *mode, *overrides]) for flags in ranges]
