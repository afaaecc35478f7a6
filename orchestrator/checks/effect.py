"""The check that a user may require: every difference between the sides was seen to take effect."""

from orchestrator.checks.case import Case
from orchestrator.checks.finding import Check
from orchestrator.checks.numeric.limits import bit_identical


def check_effect(case: Case, unproven: list[str], identical: bool) -> Check:
    """A key that cannot be observed has shown its effect if nothing else can have changed the bits."""
    if not unproven:
        return Check("effect", "pass", "every difference between the sides was observed")
    named = ", ".join(unproven)
    repeats = [bit_identical(sample.comparison) for sample in case.samples if sample.kind == "repeat"]
    if identical:
        why = "the two runs are equal in every bit"
    elif len(unproven) > 1 or set(case.differences) != set(unproven):
        why = "it is not the only difference between the sides"
    elif not (repeats and all(repeats)):
        why = "the baseline was not seen to repeat itself in every bit"
    else:
        return Check("effect", "pass", f"only {named} differs, and the bits change with it")
    return Check("effect", "error", f"nothing shows that {named} took effect: {why}")
