"""python -m benchmarks.probe [KEY=VALUE ...]: what the probe costs on SmolLM-135M, at 512 tokens a step."""

import statistics
import sys

from benchmarks.pairs import launch_pairs

STEPS, TURNS = 5, 2
SHARED = ["model=smollm_135m", "train.global_batch=1", "train.seq_len=512", f"train.steps={STEPS}", "cache=false"]
# One rank at a time, with and without the probe in turn. The two sides differ in name only.
PAIR = ["launcher.memory_gb=6", "candidate.env.SIDE=2", "checks.level=exact", "checks.require=[loss]"]
PAIR += ["checks.allow_same_code=true"]


def main() -> None:
    cases = {
        f"{probe}-{turn}": [*PAIR, f"checks.probe={probe}", f"env.TURN={turn}"]
        for turn in range(TURNS)
        for probe in ("false", "true")
    }
    result = launch_pairs("probe", cases, [*SHARED, *sys.argv[1:]])
    if result.verdict != "pass":
        raise SystemExit(f"See {result.folder / 'result.json'}")
    runs = [outcome.run for outcome in result.outcomes.values()]
    off, on = ([run for run in runs if run.spec.probe == probe] for probe in (False, True))
    print(f"\n| mean of {len(on)} runs (range) | probe off | probe on | cost |\n|---|---|---|---|")
    for title, fact, unit, scale in (
        ("step", "step_seconds", "s", 1),
        ("peak memory", "peak_memory_bytes", "GiB", 2**30),
    ):
        without, with_it = ([getattr(run, fact) / scale for run in group] for group in (off, on))
        cells = (
            f"{statistics.fmean(found):.2f} {unit} ({min(found):.2f} to {max(found):.2f})"
            for found in (without, with_it)
        )
        print(f"| {title} | {' | '.join(cells)} | {sum(with_it) / sum(without) - 1:+.1%} |")
    size = sum(path.stat().st_size for path in (on[0].folder / "probe").iterdir())
    print(f"| record | | {size / STEPS / 1e6:.2f} MB a step | |")
    print(
        f"\nLosses with and without the probe are {'bitwise equal' if off[0].losses == on[0].losses else 'DIFFERENT'}."
    )


if __name__ == "__main__":
    main()
