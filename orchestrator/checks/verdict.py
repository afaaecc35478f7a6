"""What the checks answer with."""

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["pass", "fail", "error", "skipped"]
Quantity = Literal["checkpoint", "weights", "batch", "forward", "loss", "gradient", "clipping", "grad_norm", "update"]
# Within a step, each of these can only be spoiled by those before it.
CAUSAL_ORDER: tuple[Quantity, ...] = (
    "checkpoint",
    "weights",
    "batch",
    "forward",
    "loss",
    "gradient",
    "clipping",
    "grad_norm",
    "update",
)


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
class Check:
    name: str
    verdict: Literal["pass", "fail", "error", "not_checked"]
    summary: str
    details: dict[str, Any] = field(default_factory=dict)
    divergence: Divergence | None = None
    findings: tuple[str, ...] = ()  # what the failure looks like, the most telling first


@dataclass(frozen=True)
class Sensitivity:
    """Relative errors in a gradient that would have been caught."""

    worst_tensor: float  # at step 1, as are the next two
    median_tensor: float
    common_scale: float
    all_steps: float  # the worst tensor at the worst step
    zero_gradient: tuple[str, ...]  # tensors that hold only rounding, and are left out of these figures
    statement: str
    weak: bool


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    checks: tuple[Check, ...] = ()
    first_divergence: Divergence | None = None
    diagnosis: tuple[str, ...] = ()
    sensitivity: Sensitivity | None = None
    notes: tuple[str, ...] = ()
