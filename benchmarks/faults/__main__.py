"""python -m benchmarks.faults [--seeds 1000 1001 1002] [--smollm] [KEY=VALUE ...]

Exits 1 if twinrun misses a fault that it should catch, raises a false alarm, or gives no verdict.
"""

import argparse
from collections.abc import Sequence

from benchmarks.faults.cases import ARCHITECTURES, FAULTS, LAYOUTS, SMOLLM, TRAINING
from benchmarks.faults.score import RULES, Scored, broke_its_promise, by_twinrun, scored_pairs
from benchmarks.pairs import launch_pairs

PRECISIONS = ("fp32", "bf16")


def _cases(seeds: list[int], smollm: bool) -> dict[str, Sequence[str]]:
    cases: dict[str, Sequence[str]] = {}
    for precision in PRECISIONS:
        for fault in FAULTS:
            cases[f"{precision} fault {fault.name}"] = [
                *fault.overrides,
                f"train.precision={precision}",
                f"train.seed={seeds[0]}",
            ]
        for seed in seeds:
            shared = f"train.precision={precision}", f"train.seed={seed}", *TRAINING[seed % len(TRAINING)]
            for model, built in ARCHITECTURES.items():
                for layout, laid_out in LAYOUTS.items():
                    cases[f"{precision} correct {model} {layout} {seed}"] = [*built, *laid_out, *shared]
    return cases | {name: [*lines, f"train.seed={seeds[0]}"] for name, lines in SMOLLM.items() if smollm}


def _print_table(pairs: dict[str, Scored]) -> None:
    print("\n| precision | rule | faults caught | placed at the right step and quantity | false alarms |")
    print("|---|---|---|---|---|")
    for precision in PRECISIONS:
        correct = [pair for name, pair in pairs.items() if name.startswith(f"{precision} correct")]
        for name, rule in RULES.items():
            alarms = {fault: rule(pairs[f"{precision} fault {fault.name}"]) for fault in FAULTS}
            caught = sum(alarm is not None for alarm in alarms.values())
            placed = sum(alarm == (fault.step, fault.quantity) for fault, alarm in alarms.items())
            false = sum(rule(pair) is not None for pair in correct)
            print(f"| {precision} | {name} | {caught} of {len(FAULTS)} | {placed} | {false} of {len(correct)} |")


def _problems(pairs: dict[str, Scored]) -> list[str]:
    problems = []
    for name, pair in pairs.items():
        if " correct " in name and by_twinrun(pair):
            problems.append(f"false alarm: {name}: {pair.judgement.reason}")
        elif " fault " in name and not by_twinrun(pair):
            in_fp32 = pairs[name.replace("bf16", "fp32", 1)]
            if pair is in_fp32 or broke_its_promise(pair, in_fp32):
                problems.append(f"missed: {name}: {pair.judgement.reason}")
            else:
                size = float(in_fp32.gradient_errors(zeros_too=False).max())
                print(f"below the stated sensitivity: {name}, whose worst gradient error is {size:.1e}")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1000, 1001, 1002], help="the limits were set on seeds below 100"
    )
    parser.add_argument("--smollm", action="store_true", help="add four correct pairs on SmolLM-135M")
    parser.add_argument("overrides", nargs="*", help="for every pair, such as device=cuda")
    options = parser.parse_intermixed_args()
    result = launch_pairs("faults", _cases(options.seeds, options.smollm), options.overrides)
    problems = [
        f"no verdict: {pair.point.name}: {pair.judgement.reason}"
        for pair in result.pairs
        if pair.judgement.verdict == "error"
    ]
    if not problems:
        pairs = scored_pairs(result)
        _print_table(pairs)
        print()
        for name in SMOLLM if options.smollm else ():
            print(f"{name}: {pairs[name].judgement.verdict}. {pairs[name].judgement.reason}")
        problems = _problems(pairs)
    print("\n".join(problems) or "No false alarm, and no fault missed above the stated sensitivity.")
    return 1 if problems else 0


raise SystemExit(main())
