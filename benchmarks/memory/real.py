"""Measures small models in real runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.memory.cases import small_overrides
from benchmarks.memory.measured import PEAK
from benchmarks.pairs import launch_pairs
from orchestrator.config.overrides import format_value
from orchestrator.memory.footprint import estimate_run
from orchestrator.plan.spec import Pair
from orchestrator.record import files

# Only the baseline is measured. The candidate is a script that does nothing, so the pair has no verdict.
_SHARED = [
    f"baseline.recipe.path={format_value(str(Path(__file__).with_name('measured.py')))}",
    f"candidate.recipe.path={format_value(str(Path(__file__).with_name('__init__.py')))}",
    *("train.steps=2", "checks.probe=false", "checks.require=[loss]", "cache=false"),
]


def measure_small(cases: Sequence[tuple[Any, ...]], overrides: Sequence[str]) -> dict[str, tuple[int, int]]:
    """For each case, the estimate and the largest peak of any rank."""
    named = {", ".join(map(str, case)): small_overrides(*case) for case in cases}
    result, found = launch_pairs("memory", named, [*_SHARED, *overrides]), {}
    for name, pair in zip(named, result.pairs, strict=True):
        if not isinstance(pair.point, Pair) or result.outcomes[pair.point.baseline.folder].run.fault:
            raise SystemExit(f"{name}: {pair.judgement.reason}")
        run = pair.point.baseline
        peaks = (result.folder / run.folder / files.SCRIPT_OUTPUT).glob(PEAK.format(rank="*"))
        found[name] = estimate_run(run.spec).peak, max(json.loads(path.read_text()) for path in peaks)
    return found
