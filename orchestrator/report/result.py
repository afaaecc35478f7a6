"""The outcome of a launch, and `result.json`."""

import dataclasses
import shlex
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.checks.verdict import Judgement, Verdict
from orchestrator.config import trees
from orchestrator.config.schema import SIDES
from orchestrator.plan.footprint import rank_memory
from orchestrator.plan.spec import Pair, Plan, PlannedRun, Refused
from orchestrator.record.run import Run

FORMAT_VERSION = 1
EXIT_CODES = {"pass": 0, "fail": 1, "error": 3, "pending": 4}


@dataclass(frozen=True)
class Outcome:
    run: Run
    cached: bool


@dataclass(frozen=True)
class Given:
    """Two runs or logs that existed already."""

    name: str
    baseline: dict[str, Any]
    candidate: dict[str, Any]
    axes: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class PairResult:
    point: Pair | Refused | Given
    judgement: Judgement


@dataclass(frozen=True, kw_only=True)
class Result:
    plan: Plan
    folder: Path
    pairs: list[PairResult]
    outcomes: dict[str, Outcome]  # by folder
    seconds: float

    @property
    def verdict(self) -> Verdict:
        verdicts = {pair.judgement.verdict for pair in self.pairs}
        return "fail" if "fail" in verdicts else "error" if "error" in verdicts or "pass" not in verdicts else "pass"

    def command(self, pair: Pair, *extra: str) -> str:
        """The command line that runs this pair alone."""
        replaced = {line.partition("=")[0] for line in extra}
        kept = (line for line in pair.overrides if line.partition("=")[0] not in replaced)
        return shlex.join([*self.plan.program, *kept, *extra])

    def fp32_command(self, pair: PairResult) -> str | None:
        """For a pair whose low precision made the check weak."""
        point, sensitivity = pair.point, pair.judgement.sensitivity
        if not (isinstance(point, Pair) and sensitivity and sensitivity.weak and point.level == "rounding"):
            return None
        side = point.baseline.spec.side
        if side.train.precision == "fp32":
            return None
        keys = ["train.precision", *(["model.dtype"] if side.model.dtype != "fp32" else [])]
        return self.command(point, *(f"{name}.{key}=fp32" for key in keys for name in SIDES))

    def common_to_failures(self) -> dict[str, list[Any]]:
        """For each swept key, the values that the failures have, where pairs with other values passed."""
        judged = [pair for pair in self.pairs if pair.judgement.verdict in ("pass", "fail")]
        failed = [pair.point.axes for pair in judged if pair.judgement.verdict == "fail"]
        common = {}
        for key in failed[0] if failed else ():
            values = list({repr(axes.get(key)): axes.get(key) for axes in failed}.values())
            if not trees.is_secret(key) and any(pair.point.axes.get(key) not in values for pair in judged):
                common[key] = values
        return common


def _side(result: Result, planned: PlannedRun) -> dict[str, Any]:
    outcome = result.outcomes[planned.folder]
    return {
        "dir": planned.folder,
        "cached": outcome.cached,
        "world_size": planned.spec.world_size,
        "device": planned.spec.device,
        "seconds": outcome.run.seconds,
        "estimated_memory_bytes": rank_memory(planned.spec),
        "peak_memory_bytes": outcome.run.most("peak_memory_bytes"),
        "step_seconds": outcome.run.most("step_seconds"),
        "fault": dataclasses.asdict(outcome.run.fault) if outcome.run.fault else None,
        "observed": next(iter(outcome.run.observed), None),
    }


def _pair(result: Result, pair: PairResult) -> dict[str, Any]:
    point, judgement = pair.point, pair.judgement
    document: dict[str, Any] = {
        "name": point.name,
        "verdict": judgement.verdict,
        "reason": judgement.reason,
        "axes": trees.hide_secrets(point.axes),
        "baseline": None,
        "candidate": None,
        "checks": [
            {"name": check.name, "verdict": check.verdict, "summary": check.summary, **check.details}
            for check in judgement.checks
        ],
        "first_divergence": dataclasses.asdict(judgement.first_divergence) if judgement.first_divergence else None,
        "diagnosis": judgement.diagnosis,
        "sensitivity": dataclasses.asdict(judgement.sensitivity) if judgement.sensitivity else None,
    }
    if isinstance(point, Given):
        document |= {"baseline": point.baseline, "candidate": point.candidate, "notes": judgement.notes}
    if isinstance(point, Pair):
        document |= {
            "baseline": _side(result, point.baseline),
            "candidate": _side(result, point.candidate),
            "noise": [_side(result, run) | {"observed": None} for run in point.noise],
            "level": point.level,
            "differences": {key: dict(zip(SIDES, values, strict=True)) for key, values in point.differences.items()},
            "notes": [*point.notes, *judgement.notes],
            "command": result.command(point),
            "fp32_command": result.fp32_command(pair),
        }
    return document


def _version() -> str:
    try:
        return metadata.version("twinrun")
    except metadata.PackageNotFoundError:
        return "unknown"


def to_document(result: Result) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "twinrun": _version(),
        "name": result.plan.name,
        "verdict": result.verdict,
        "seconds": result.seconds,
        "common_to_failures": result.common_to_failures(),
        "pairs": [_pair(result, pair) for pair in result.pairs],
    }
