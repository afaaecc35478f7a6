"""Proof that two environments were different ones."""

from typing import Any

from orchestrator.checks.verdict import Check
from orchestrator.record.run import Run

_FIRST = ("python", "torch", "transformers", "accelerate")
_MOST_SHOWN = 4


def _imported(run: Run) -> dict[str, dict[str, str]]:
    seen = run.observed[0]
    version = seen["versions"]["python"]
    return {"python": {"version": version, "path": seen["paths"]["python"], "digest": version}} | seen["imported"]


def _show(found: dict[str, str] | None) -> str:
    return f"{found['version']} ({found['path']})".strip() if found else "not imported"


def check_environments(baseline: Run, candidate: Run) -> Check | None:
    """By content, since two checkouts can have one version, and two copies have two paths."""
    if not all("imported" in run.observed[0] for run in (baseline, candidate)):
        return None
    ours, theirs = _imported(baseline), _imported(candidate)
    shared = sorted(ours.keys() & theirs.keys(), key=lambda name: (name not in _FIRST, name))
    differing = [name for name in shared if ours[name]["digest"] != theirs[name]["digest"]]
    alone = sorted(ours.keys() ^ theirs.keys())
    # Another layout imports more of one and the same environment.
    if all(
        baseline.spec["side"][key] == candidate.spec["side"][key] for key in ("parallelism", "fsdp", "train", "recipe")
    ):
        differing += alone
    details: dict[str, Any] = {
        "packages": {name: {"baseline": ours.get(name), "candidate": theirs.get(name)} for name in (*shared, *alone)},
        "differing": differing,
    }
    if not differing:
        listed = ", ".join(f"{name} {ours[name]['version']}" for name in _FIRST if name in shared)
        summary = f"the two environments prove to be the same: both imported the same code ({listed})"
        return Check("environment", "error", summary, details)
    shown = [f"{name} {_show(ours.get(name))} -> {_show(theirs.get(name))}" for name in differing[:_MOST_SHOWN]]
    more = f"; and {len(differing) - _MOST_SHOWN} more" if differing[_MOST_SHOWN:] else ""
    return Check("environment", "pass", "; ".join(shown) + more, details)
