"""The outcome of a launch, and `result.json`."""

import dataclasses
import fnmatch
import shlex
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.checks.verdict import Judgement, Verdict
from orchestrator.config import trees
from orchestrator.config.schema import SIDES
from orchestrator.history.trend import Trend
from orchestrator.plan.footprint import rank_memory
from orchestrator.plan.spec import Pair, Plan, PlannedRun, Refused
from orchestrator.record import files
from orchestrator.record.night import Night
from orchestrator.record.run import Run
from orchestrator.report import words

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
    command: str
    axes: dict[str, Any] = dataclasses.field(default_factory=dict)
    group: str = ""


@dataclass(frozen=True)
class PairResult:
    point: Pair | Refused | Given
    judgement: Judgement
    trend: Trend | None = None

    @property
    def known_failure(self) -> dict[str, Any] | None:
        known = self.point.known_failure if isinstance(self.point, Pair) else None
        verdict, first = self.judgement.verdict, self.judgement.first_divergence
        if known is None:
            return None
        same = (
            first is not None
            and (first.step, first.quantity) == (known.step, known.quantity)
            and fnmatch.fnmatchcase(first.tensor or "", known.tensor)
            and not any(
                check.name == "golden" and check.verdict in ("fail", "error") for check in self.judgement.checks
            )
        )
        status = {"fail": "as_known" if same else "fails_otherwise", "pass": "passes"}.get(verdict, "no_verdict")
        return {"reason": known.reason, "step": known.step, "quantity": known.quantity, "status": status}

    @property
    def state(self) -> str:
        return words.state({"verdict": self.judgement.verdict, "known_failure": self.known_failure})


@dataclass(frozen=True, kw_only=True)
class Past:
    name: str
    nights: list[Night]  # the latest, with this one last
    missed: list[int]  # before each of them
    last_good: str | None
    dropped: list[str]  # pairs that the night before had
    unreadable: list[str]


@dataclass(frozen=True, kw_only=True)
class Result:
    plan: Plan
    folder: Path
    pairs: list[PairResult]
    outcomes: dict[str, Outcome]  # by folder
    seconds: float
    past: Past | None = None

    @property
    def verdict(self) -> Verdict:
        verdicts = {"pass" if pair.state == words.KNOWN else pair.state for pair in self.pairs}
        return "fail" if "fail" in verdicts else "error" if "error" in verdicts or "pass" not in verdicts else "pass"

    def command(self, pair: Pair, *extra: str) -> str:
        """The command line that runs this pair alone."""
        replaced = {line.partition("=")[0] for line in extra}
        if extra:
            replaced.add("golden.dir")  # whose goldens are of another config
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
        groups = {pair.point.group for pair in self.pairs if pair.state == "fail"}
        judged = [pair for pair in self.pairs if pair.state in ("pass", "fail") and {pair.point.group} == groups]
        failed = [pair.point.axes for pair in judged if pair.state == "fail"]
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
        "group": point.group,
        "known_failure": pair.known_failure,
        "history": dataclasses.asdict(pair.trend) if pair.trend else None,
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
        document |= {
            "baseline": point.baseline,
            "candidate": point.candidate,
            "notes": judgement.notes,
            "command": point.command,
        }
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


def _history(past: Past) -> dict[str, Any]:
    return {
        "name": past.name,
        "previous_night": past.nights[-2].started if past.nights[1:] else None,
        "last_good_night": past.last_good,
        "missed_nights": past.missed[-1],
        "dropped_pairs": past.dropped,
        "unreadable": past.unreadable,
    }


def to_document(result: Result) -> dict[str, Any]:
    """Every report is made from this, so that none can say what it does not, or hold a secret."""
    document = {
        "format_version": FORMAT_VERSION,
        "twinrun": _version(),
        "name": result.plan.name,
        "verdict": result.verdict,
        "started": result.plan.metadata.started or None,
        "seconds": result.seconds,
        "code": result.plan.metadata.code,
        "history": _history(result.past) if result.past else None,
        "common_to_failures": result.common_to_failures(),
        "pairs": [_pair(result, pair) for pair in result.pairs],
    }
    return result.plan.secrets().hide(files.strict(document))
