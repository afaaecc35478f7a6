"""What a pass does not show: differences that were not observed, and checks that could not be made."""

from orchestrator.checks.case import Case
from orchestrator.checks.numeric.limits import bit_identical
from orchestrator.checks.verdict import Check, Judgement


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


def not_checked(checks: list[Check]) -> tuple[str, ...]:
    found = []
    for check in checks:
        if check.verdict == "not_checked":
            found.append(check.name)
        elif steps := check.unseen_steps:
            more = f" and {len(steps) - 1} more" if steps[1:] else ""
            found.append(f"{check.name} at step {steps[0]}{more}")
    return tuple(found)


def reason_of_a_pass(judgement: Judgement, lead: str = "The runs agree") -> str:
    """What the pass is worth, and then what it does not show."""
    worth = judgement.sensitivity.statement if judgement.sensitivity else "losses alone are weak evidence"
    sentences = [f"{lead}: {worth}."]
    if judgement.unproven:
        sentences.append(f"Unproven, since twinrun could not observe it: {', '.join(judgement.unproven)}.")
    if judgement.bit_identical:
        ignored = ", as they would be if a switch was ignored" if judgement.unproven else ""
        sentences.append(f"The two runs are equal in every bit{ignored}.")
    if judgement.not_checked:
        sentences.append(f"Not checked: {', '.join(judgement.not_checked)}.")
    return " ".join(sentences)
