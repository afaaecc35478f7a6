"""What the checks answer with."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from orchestrator.config.schema import Quantity

Verdict = Literal["pass", "fail", "error", "skipped"]
Obstacle = Literal["precision", "drift", "kinks"]
# The checks of what training computes from all that came before. Any other is of a setting, an input or a promise.
COMPUTED = frozenset(
    {
        "outputs",
        "loss",
        "gradients",
        "clipping",
        "grad_norm",
        "updates",
        "tensor_updates",
        "final_weights",
        "buffers",
        "copies",
        "saved_files",
        "low_precision",
    }
)
CAUSAL_ORDER: tuple[Quantity, ...] = get_args(Quantity)


@dataclass(frozen=True)
class Divergence:
    step: int
    quantity: Quantity
    tensor: str | None = None
    module: str | None = None

    @property
    def order(self) -> tuple[int, int]:
        return self.step, CAUSAL_ORDER.index(self.quantity)


@dataclass(frozen=True)
class Curve:
    """Two logged series, thinned out for a plot."""

    steps: list[int]
    baseline: list[float]
    candidate: list[float]
    tolerance: list[float]
    factor: float = 1.0  # by which the candidate's values have been multiplied


@dataclass(frozen=True)
class ErrorMap:
    """Error against its limit, for tensors by steps. Where there are too many, neighbours share their worst."""

    quantity: str
    names: list[str]
    steps: list[int]
    cells: bytes  # row by row: 0 if not judged, else 128 + 16 x log10(error / limit), held to 1..255


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Literal["pass", "fail", "error", "not_checked"]
    summary: str
    details: dict[str, Any] = field(default_factory=dict)
    divergence: Divergence | None = None
    findings: tuple[str, ...] = ()  # what the failure looks like, the most telling first
    curve: Curve | None = field(default=None, compare=False, repr=False)
    too_blunt: bool = False  # for an error: whether a sharper pair can settle it
    unseen_steps: tuple[int, ...] = ()  # at which a check that passed had nothing to compare
    unproven: tuple[str, ...] = ()  # what it met and could not compare


@dataclass(frozen=True)
class Sensitivity:
    """Relative errors in a gradient, or in an update, that would have been caught."""

    worst_tensor: float  # at step 1, as are the next two
    median_tensor: float
    common_scale: float
    all_steps: float  # the worst tensor at the worst step
    zero_gradient: tuple[str, ...]  # tensors that hold only rounding, and are left out of these figures
    statement: str
    weak: bool  # whether there are any weak steps
    weak_steps: tuple[tuple[int, int], ...] = ()  # ranges, each with its last step
    worst_update: float | None = None  # of any tensor at any step, beyond the rounding of its weights
    median_update: float | None = None  # the median tensor at the worst step
    estimated: bool = False  # whether the pair passed with no noise runs, from which the figures otherwise come


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    checks: tuple[Check, ...] = ()
    first_divergence: Divergence | None = None
    diagnosis: tuple[str, ...] = ()
    sensitivity: Sensitivity | None = None
    notes: tuple[str, ...] = ()
    likely_causes: tuple[str, ...] = ()  # the lines of the diagnosis that are guessed from the configs
    # The next three qualify a pass.
    unproven: tuple[str, ...] = ()  # what differs between the sides, or was trained, and was not observed
    not_checked: tuple[str, ...] = ()  # the checks that could not be made, or not at every step
    bit_identical: bool = False
    # What kept it from being sharp, so far as a follow-up could remove that. With an `error`, nothing else is wrong.
    obstacles: frozenset[Obstacle] = frozenset()
    chance: Obstacle | None = None  # for a `fail`: what could explain all of it, in runs that are both correct
    # What the sides must be made to share before the rest of their training can be compared.
    unshared: Literal["dropout", "batches"] | None = None
    sharp_steps: frozenset[int] = field(default=frozenset(), compare=False, repr=False)  # at which the runs agreed
    follow_ups: tuple["FollowUpResult", ...] = ()
    maps: tuple[ErrorMap, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class FollowUpResult:
    controls: tuple[str, ...]
    judgement: Judgement  # `skipped` if it could not be run
    folders: tuple[str, ...] = ()  # of its baseline and its candidate


def with_checks(judgement: Judgement, checks: list[Check], lead: str) -> Judgement:
    """Adds checks that look beyond the pair. They can take a pass away, and never give one."""
    judgement = replace(judgement, checks=(*judgement.checks, *checks))
    for check in checks:
        if judgement.verdict == "pass" and check.verdict in ("fail", "error"):
            return replace(
                judgement,
                verdict="fail" if check.verdict == "fail" else "error",
                reason=f"The two sides agree, but {lead}{check.summary}.",
                first_divergence=check.divergence,
                diagnosis=check.findings or (check.summary,),
                sensitivity=None,
            )
        if check.verdict in ("fail", "error") and judgement.diagnosis:
            return replace(judgement, diagnosis=(*judgement.diagnosis, f"besides, {lead}{check.summary}"))
    return judgement


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if 1e-3 <= share < 10 else f"{share:.1e}"
