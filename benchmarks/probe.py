"""python -m benchmarks.probe [KEY=VALUE ...]: what the probe costs on SmolLM-135M, at 512 tokens a step."""

import statistics
import sys

from benchmarks.pairs import launch_pairs
from orchestrator.plan.spec import Pair

STEPS = 6
SHARED = ["model=smollm_135m", "train.global_batch=1", "train.seq_len=512", f"train.steps={STEPS}", "cache=false"]
# One rank at a time. The two sides differ in name only, which gives two measurements of each.
PAIR = ["launcher.memory_gb=6", "candidate.env.SIDE=2", "checks.level=exact", "checks.require=[loss]"]


def main() -> None:
    cases = {probe: [*PAIR, f"checks.probe={probe}"] for probe in ("false", "true")}
    result = launch_pairs("probe", cases, [*SHARED, *sys.argv[1:]])
    if result.verdict != "pass":
        raise SystemExit(f"See {result.folder / 'result.json'}")
    off, on = (
        [result.outcomes[run.folder].run for run in (pair.point.baseline, pair.point.candidate)]
        for pair in result.pairs
        if isinstance(pair.point, Pair)
    )
    print("\n| | probe off | probe on | cost |\n|---|---|---|---|")
    for title, fact, unit, scale in (
        ("step", "step_seconds", "s", 1),
        ("peak memory", "peak_memory_bytes", "GiB", 2**30),
    ):
        without, with_it = (statistics.fmean(run.observed[0][fact] for run in runs) / scale for runs in (off, on))
        print(f"| {title} | {without:.2f} {unit} | {with_it:.2f} {unit} | {with_it / without - 1:+.1%} |")
    size = sum(path.stat().st_size for path in (on[0].folder / "probe").iterdir())
    print(f"| record | | {size / STEPS / 1e6:.2f} MB a step | |")
    print(
        f"\nLosses with and without the probe are {'bitwise equal' if off[0].losses == on[0].losses else 'DIFFERENT'}."
    )


if __name__ == "__main__":
    main()
