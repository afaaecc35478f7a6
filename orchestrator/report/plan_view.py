"""Shows what is about to run."""

import json
from pathlib import Path

from rich.console import Console

from orchestrator.memory.footprint import rank_memory
from orchestrator.plan.spec import Pair, Plan
from orchestrator.report.console import badge, print_rows, size
from orchestrator.wording import plural

_MOST_ROWS = 40


def _differences(pair: Pair) -> str:
    def show(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return "; ".join(f"{key}: {show(ours)} -> {show(theirs)}" for key, (ours, theirs) in pair.differences.items())


def _memory(pair: Pair) -> str:
    sides = [rank_memory(run.spec) for run in (pair.baseline, pair.candidate)]
    if not any(sides):
        return "memory not covered"
    return " -> ".join(size(found) if found else "not covered" for found in sides) + " a rank"


def show_plan(console: Console, plan: Plan, folder: Path, *, most_rows: int | None = _MOST_ROWS) -> None:
    noise = sum(run.spec.noise is not None for run in plan.runs)
    if_needed = ", where that is needed" if any(pair.noise_on_demand for pair in plan.pairs) else ""
    runs = plural(len(plan.runs), "run") + (f" ({noise:,} of them measure noise{if_needed})" if noise else "")
    console.print(f"{plan.name}: {plural(len(plan.pairs), 'pair')}, {runs}, in {folder}", style="bold", soft_wrap=True)
    print_rows(
        console,
        [
            (
                point.name,
                f"{plural(point.candidate.spec.world_size, 'rank')}, {point.candidate.spec.device}",
                point.level,
                _memory(point),
                _differences(point),
            )
            if isinstance(point, Pair)
            else (point.name, badge(point.verdict), "", "", point.reason)
            for point in plan.points[:most_rows]
        ],
    )
    if most_rows and len(plan.points) > most_rows:
        console.print(f"  and {len(plan.points) - most_rows:,} more, which `plan` lists")
    if plan.follow_up_runs:
        console.print(
            f"  follow-ups for pairs that are not sharp would take up to {len(plan.follow_up_runs):,} more runs"
        )
    for note in dict.fromkeys(note for pair in plan.pairs for note in pair.notes):
        console.print(f"  {note}", soft_wrap=True)
