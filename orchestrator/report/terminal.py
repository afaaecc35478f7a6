"""The verdict, as the terminal shows it."""

import os
import textwrap
from collections import Counter

from rich.console import Console
from rich.text import Text

from orchestrator.checks.patterns import percent
from orchestrator.checks.verdict import Check
from orchestrator.plan.footprint import rank_memory
from orchestrator.plan.spec import Pair
from orchestrator.report.console import badge, print_rows, size
from orchestrator.report.result import PairResult, Result

_MOST_DETAILED = 5


def _check_summary(check: Check, pair_failed: bool) -> str:
    if check.name == "loss" and pair_failed and check.details.get("within_2_percent"):
        return f"{check.summary}; the usual 2% rule would have passed this pair"
    return check.summary


def _advice(result: Result, pair: PairResult) -> list[str]:
    judgement, point = pair.judgement, pair.point
    lines = [f"- {line}" for line in (*judgement.diagnosis[1:], *judgement.notes)]
    if not isinstance(point, Pair):
        return lines
    for planned in (point.baseline, point.candidate, *point.noise):
        if fault := result.outcomes[planned.folder].run.fault:
            lines += fault.traceback.splitlines()[-12:]
            lines.append(f"Log: {os.path.normpath(result.folder / planned.folder / (fault.log or ''))}")
            break
    if command := result.fp32_command(pair):
        lines += ["Low precision makes this check weak. For a sharp one, repeat the pair in fp32:", f"  {command}"]
    if judgement.verdict != "pass" and len(result.pairs) > 1:
        lines.append(f"Repeat: {result.command(point)}")
    return lines


def _memory(result: Result, pair: Pair) -> str:
    sides = []
    for side, planned in (("baseline", pair.baseline), ("candidate", pair.candidate)):
        peak, estimate = result.outcomes[planned.folder].run.most("peak_memory_bytes"), rank_memory(planned.spec)
        sides.append(f"{side} {size(peak or 0)}" + (f" (tensors estimated at {size(estimate)})" if estimate else ""))
    of = "tensors" if pair.baseline.spec.device == "cuda" else "whole process"
    return f"peak memory of a rank's {of}: {', '.join(sides)}"


def _show_pair(console: Console, result: Result, pair: PairResult, *, checks: bool) -> None:
    judgement = pair.judgement
    console.print()
    console.print(badge(judgement.verdict) + Text(f" {pair.point.name}: {judgement.reason}", style="not bold default"))
    if advice := _advice(result, pair):
        console.print(textwrap.indent("\n".join(advice), "  "), soft_wrap=True)
    if checks and judgement.checks:
        console.print()
        failed = judgement.verdict == "fail"
        print_rows(
            console, [(check.name, badge(check.verdict), _check_summary(check, failed)) for check in judgement.checks]
        )
        if isinstance(pair.point, Pair):
            console.print(f"\n  {_memory(result, pair.point)}", soft_wrap=True)


def _short_reason(pair: PairResult) -> str:
    sensitivity = pair.judgement.sensitivity
    if pair.judgement.verdict != "pass" or not sensitivity or not sensitivity.worst_tensor:
        return pair.judgement.reason
    weak = " (weak)" if sensitivity.weak else ""
    return f"a gradient error above {percent(sensitivity.worst_tensor)} at step 1 would have been caught{weak}"


def _show_sweep(console: Console, result: Result) -> None:
    notable = [
        pair for pair in result.pairs if pair.judgement.verdict in ("fail", "error") and isinstance(pair.point, Pair)
    ]
    notable += [pair for pair in result.pairs if pair.judgement.verdict == "pass" and result.fp32_command(pair)][:1]
    for pair in notable[:_MOST_DETAILED]:
        _show_pair(console, result, pair, checks=False)
    console.print()
    rows: list[tuple[Text | str, ...]] = [("pair", "verdict", "loss alone", "reason")]
    for pair in result.pairs:
        loss = next((check.verdict for check in pair.judgement.checks if check.name == "loss"), "")
        rows.append((pair.point.name, badge(pair.judgement.verdict), loss, _short_reason(pair)))
    print_rows(console, rows)
    if common := result.common_to_failures():
        shared = "; ".join(f"{key}={' or '.join(map(str, values))}" for key, values in common.items())
        console.print(f"\nThe failures have in common: {shared}", soft_wrap=True)


def show_result(console: Console, result: Result) -> None:
    if len(result.pairs) == 1:
        _show_pair(console, result, result.pairs[0], checks=True)
    else:
        _show_sweep(console, result)
    counts = Counter(pair.judgement.verdict for pair in result.pairs)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    reused = f", {sum(outcome.cached for outcome in result.outcomes.values())} of {len(result.outcomes)} runs reused"
    summary = (
        f" ({tally}) in {result.seconds:.1f} s{reused if result.outcomes else ''}: {result.folder / 'result.json'}"
    )
    console.print()
    console.print(badge(result.verdict) + Text(summary, style="not bold default"), soft_wrap=True)
