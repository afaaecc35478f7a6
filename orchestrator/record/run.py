"""An ended run, as the checks read it."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from orchestrator.record import files

FaultKind = Literal[
    "python_error",
    "out_of_memory",
    "dead_rank",
    "timeout",
    "hang",
    "port_taken",
    "disk_full",
    "bad_record",
    "not_started",
    "preempted",
    "cancelled",
    "rejected",
    "changed",
    "job_failed",
]


class BadRecord(Exception):
    """A run folder that is incomplete, damaged or of an unknown format."""


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    message: str
    log: str | None = None  # relative to the run folder
    traceback: str = ""


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    key: str = ""  # a digest of all that decided the run
    fault: Fault | None = None
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    logged: bool = True  # whether the losses are the script's own, and not `backward_losses`
    backward_losses: list[float] = field(default_factory=list)  # the mean over ranks of what backward was given
    observed: list[dict[str, Any]] = field(default_factory=list)  # by rank
    earlier: list[dict[str, Any]] = field(default_factory=list)  # the `spec` and `observed` of runs that it resumed
    audit: dict[str, str | None] = field(default_factory=dict)  # the script's own checks, each with its problem
    probed_steps: int = 0
    seconds: float = 0.0
    cacheable: bool = False

    @property
    def steps(self) -> int:
        return sum(
            observed[0]["steps"] for observed in (self.observed, *(segment["observed"] for segment in self.earlier))
        )

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        return files.read_json(self.folder / files.SPEC)

    @property
    def is_script(self) -> bool:
        return bool(self.spec["side"]["recipe"]["name"] == "script")

    @property
    def first_random_draw(self) -> str:
        return self.observed[0]["first_random_module"] or "the script's own code"

    @property
    def environment(self) -> dict[str, str]:
        return {**self.observed[0]["versions"], "hardware": self.observed[0]["hardware"]} if self.observed else {}

    def most(self, fact: str) -> float | None:
        """Over the ranks."""
        return max((rank[fact] for rank in self.observed), default=None)

    def was_asked(self, key: str) -> bool:
        """A user's own script knows nothing of twinrun's defaults."""
        return not self.is_script or key in self.spec["asked"]

    def precision(self) -> str | None:
        """That of the narrowest matrix product, if any was seen."""
        seen = {dtype.replace("fp64", "fp32") for rank in self.observed for dtype in rank["compute_dtypes"]}
        return next((precision for precision in ("bf16", "fp16", "fp32") if precision in seen), None)


def seal(run: Run) -> None:
    """Write the manifest, last of all: a folder without one holds no finished run."""
    if run.fault is None:
        files.write_json(run.folder / files.LOSSES, run.losses)
    evidence = [] if run.fault else [files.LOSSES]
    evidence += [f"{files.PROBE}/{path.name}" for path in sorted((run.folder / files.PROBE).glob("*")) if not run.fault]
    manifest = {
        "format_version": files.FORMAT_VERSION,
        **{key: value for key, value in dataclasses.asdict(run).items() if key not in ("folder", "losses")},
        "files": {name: files.file_digest(run.folder / name) for name in evidence},
    }
    files.write_json(run.folder / files.MANIFEST, manifest | {"digest": files.digest(files.strict(manifest))})


def _floats(values: list[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def open_run(folder: Path) -> Run:
    """Read a sealed run, checking each file against its digest."""
    try:
        manifest = files.read_json(folder / files.MANIFEST)
        if manifest["format_version"] > files.FORMAT_VERSION:
            raise BadRecord(f"{folder} was written by a newer twinrun (format {manifest['format_version']})")
        if manifest.pop("digest") != files.digest(manifest):
            raise BadRecord(f"{folder / files.MANIFEST} is damaged")
        for name, expected in manifest["files"].items():
            if files.file_digest(folder / name) != expected:
                raise BadRecord(f"{folder / name} is damaged")
        fault = Fault(**manifest["fault"]) if manifest["fault"] else None
        return Run(
            folder=folder,
            fault=fault,
            losses=[] if fault else _floats(files.read_json(folder / files.LOSSES)),
            grad_norms=_floats(manifest["grad_norms"]),
            backward_losses=_floats(manifest["backward_losses"]),
            **{
                key: manifest[key]
                for key in ("key", "logged", "observed", "earlier", "audit", "probed_steps", "seconds", "cacheable")
            },
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadRecord(f"{folder} holds no readable run ({error})") from None
