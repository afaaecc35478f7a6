"""The benchmark's table, and what it holds against twinrun."""

from collections.abc import Iterator

from benchmarks.faults.cases import PRECISIONS
from benchmarks.faults.score import Outcome

PLACED_SHARE = 0.9
_COLUMNS = ("precision", "rule", "faults caught", "placed", "false alarms", "no verdict", "weak correct passes")


def _cells(outcomes: list[Outcome]) -> list[str]:
    faulty = [outcome for outcome in outcomes if outcome.case.fault]
    correct = [outcome for outcome in outcomes if not outcome.case.fault and outcome.verdict != "skipped"]
    return [
        f"{sum(outcome.verdict == 'fail' for outcome in faulty)} of {len(faulty)}",
        str(sum(outcome.placed for outcome in faulty)),
        f"{sum(outcome.verdict == 'fail' for outcome in correct)} of {len(correct)}",
        str(sum(outcome.verdict == "error" for outcome in outcomes)),
        str(sum(outcome.verdict == "pass" and outcome.weak for outcome in correct)),
    ]


def table(outcomes: list[Outcome]) -> str:
    """A row for each precision and rule. A layout that a model cannot have is skipped, and is not counted."""
    rows = [list(_COLUMNS), ["---"] * len(_COLUMNS)]
    for precision in PRECISIONS:
        held = [outcome for outcome in outcomes if outcome.case.precision == precision]
        for rule in dict.fromkeys(outcome.rule for outcome in held):
            rows.append([precision, rule, *_cells([outcome for outcome in held if outcome.rule == rule])])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _problem(outcome: Outcome) -> str | None:
    if outcome.verdict == "error":
        return "no verdict"
    if outcome.case.fault:
        return None if outcome.verdict == "fail" else "missed"
    if outcome.verdict == "fail":
        return "false alarm"
    if outcome.verdict == "pass" and outcome.weak and outcome.case.precision == "fp32":
        return "weak"
    return None


def misplaced(outcomes: list[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        if (fault := outcome.case.fault) and outcome.verdict == "fail" and not outcome.placed:
            yield f"misplaced: {outcome.case.name}: found at {outcome.place}, planted at {fault.step, fault.quantity}"


def problems(outcomes: list[Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        if problem := _problem(outcome):
            yield f"{problem}: {outcome.case.name}: {outcome.reason}"
    for precision in PRECISIONS:
        placed = [outcome.placed for outcome in outcomes if outcome.case.fault and outcome.case.precision == precision]
        if sum(placed) < PLACED_SHARE * len(placed):
            yield f"too few placed in {precision}: {sum(placed)} of {len(placed)}"
