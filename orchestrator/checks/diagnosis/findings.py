"""What a difference in the parameters' gradients or updates looks like."""

import math
from collections.abc import Iterator

import torch

from orchestrator.checks.diagnosis import patterns
from orchestrator.checks.evidence import Evidence
from orchestrator.checks.numeric.distance import Comparison
from orchestrator.wording import percent

NOUNS = {"gradient": "gradient", "clipping": "clipped gradient", "update": "update", "final": "final weight"}


def first_in_backward(comparison: Comparison, over: torch.Tensor) -> int:
    """Of the tensors that are over their limits, the one whose gradient the backward pass reaches first."""
    return next(column for column in reversed(patterns.forward_order(comparison)) if over[column])


def tensor_findings(evidence: Evidence, quantity: str, step: int, column: int, over: torch.Tensor) -> Iterator[str]:
    distance, limit, noun = evidence.comparison[quantity], evidence.limits.error[quantity], NOUNS[quantity]
    everything = distance.compared[step] & limit[step].isfinite()
    count, total = int(over.sum()), int(everything.sum())
    if not distance.other_norm[step][everything].any():
        yield f"every {noun} is zero in the candidate"
        return
    differs_in_length = (distance.dense_error > limit)[step].any()  # as it does not after a faint decay
    for among, which in ((everything, f"every {noun} is"), (over, f"{count} of {total} {noun}s are")):
        if differs_in_length and (factor := patterns.common_factor(distance, limit, step, among)):
            fraction = patterns.fraction(factor) if among is everything else None
            plainly = f"the {noun}s are {fraction} of the baseline's: " if fraction else ""
            yield f"{plainly}{which} {patterns.describe_factor(factor, evidence.baseline, evidence.candidate)}"
            if among is everything:
                return
            break
    yield f"the {noun} of {distance.names[column]} {evidence.size(quantity, step, column)}"
    if quantity == "gradient" and count > 1 and (rough := patterns.rough_factor(distance, step, everything)):
        yield f"taken together, the gradients are about {rough:.2g} times the baseline's"
    worst = int(distance.relative[step].where(over, 0.0).nan_to_num(math.inf).argmax())
    if count > 1:
        furthest = f"{distance.names[worst]}, by {percent(float(distance.relative[step, worst]))}"
        yield f"{count} of {total} {noun}s differ; the furthest off is {furthest}"
    if quantity == "gradient" and count < total and (module := distance.names[column].rpartition(".")[0]):
        yield f"in the order of the backward pass, it first appears in {module}"
