"""python -m benchmarks.faults [KEY=VALUE ...] [--only PART] [--match TEXT] [--seeds N ...] [--smollm]

Exits 1 if twinrun misses a fault, places too few, raises a false alarm, gives no verdict, or passes weakly in fp32.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.faults import tally
from benchmarks.faults.cases import Case, fault_cases, long_correct_cases, recipe_cases, smollm_cases
from benchmarks.faults.pipeline_cases import pipeline_cases, pipeline_fault_cases
from benchmarks.faults.score import Outcome, twinrun_outcomes, usual_outcomes
from benchmarks.faults.script_cases import script_cases, trained_fault_cases
from benchmarks.faults.zero_cases import zero_cases, zero_fault_cases
from benchmarks.pairs import launch_pairs
from orchestrator.config.overrides import format_override
from orchestrator.engine.result import Result
from orchestrator.store import output

PARTS = ("faults", "late", "trained", "recipes", "scripts", "pipeline-faults", "pipelines", "zero-faults", "zero")
DEFAULT, WITHOUT_CONTROLS = "twinrun", "twinrun, controls off"
_CONTROLS_OFF = ("controls.fp32=false", "controls.rewind=false")
_OUTPUT_DIR = "output_dir="


def _launches(options: argparse.Namespace) -> Iterator[tuple[str, list[Case]]]:
    """Each is small enough that the cache still holds its runs when they are judged again."""
    first = options.seeds[0]
    if "faults" in options.only:
        yield "faults", list(fault_cases(first, late=False))
    if "late" in options.only:
        yield "late", [*fault_cases(first, late=True), *long_correct_cases(first)]
    if "trained" in options.only:
        yield "trained", list(trained_fault_cases(first))
    if "zero-faults" in options.only:
        yield "zero-faults", list(zero_fault_cases(first))
    if "pipeline-faults" in options.only:
        yield "pipeline-faults", list(pipeline_fault_cases(first))
    for seed in options.seeds:
        if "pipelines" in options.only:
            yield f"pipelines-{seed}", list(pipeline_cases(seed))
        if "zero" in options.only:
            yield f"zero-{seed}", list(zero_cases(seed))
        if "recipes" in options.only:
            yield f"recipes-{seed}", list(recipe_cases(seed))
        if "scripts" in options.only:
            yield f"scripts-{seed}", list(script_cases(seed))
    if options.smollm:
        yield "smollm", list(smollm_cases(first))


def _launch(cases: dict[str, Case], folder: Path, overrides: list[str]) -> Result:
    shared = ["cache=true", *overrides, format_override("output_dir", str(folder))]
    return launch_pairs("faults", {name: case.overrides for name, case in cases.items()}, shared)


def _outcomes(cases: dict[str, Case], folder: Path, overrides: list[str], *, compare: bool) -> Iterator[Outcome]:
    yield from twinrun_outcomes(DEFAULT, cases, _launch(cases, folder, overrides))
    if compare:
        result = _launch(cases, folder.with_name(f"{folder.name}-controls-off"), [*overrides, *_CONTROLS_OFF])
        yield from twinrun_outcomes(WITHOUT_CONTROLS, cases, result)
        yield from usual_outcomes(cases, result)


def _measure(launches: dict[str, dict[str, Case]], options: argparse.Namespace) -> list[Outcome]:
    """Every launch gets a folder of its own, under the one `output_dir`."""
    given = [line.removeprefix(_OUTPUT_DIR) for line in options.overrides if line.startswith(_OUTPUT_DIR)]
    overrides = [line for line in options.overrides if not line.startswith(_OUTPUT_DIR)]
    folder = Path(given[-1]) if given else output.new_folder(output.OUTPUTS / "faults")
    outcomes: list[Outcome] = []
    for name, cases in launches.items():
        outcomes += _outcomes(cases, folder / name, overrides, compare=not options.no_comparison)
    return outcomes


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part; may be given again")
    parser.add_argument("--match", default="", metavar="TEXT", help="run the pairs whose names hold this text")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[2000, 2001, 2002], help="the limits were set on seeds below 100"
    )
    parser.add_argument("--smollm", action="store_true", help="add four correct pairs on SmolLM-135M")
    parser.add_argument("--no-comparison", action="store_true", help="judge with the default settings alone")
    parser.add_argument("--list", action="store_true", help="print the names of the pairs, and run nothing")
    parser.add_argument("overrides", nargs="*", help="for every pair, such as device=cuda")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    options.only = options.only or PARTS
    launches = {}
    for name, cases in _launches(options):
        if matching := {case.name: case for case in cases if options.match in case.name}:
            launches[name] = matching
    if not launches:
        parser.error(f"no pair's name holds {options.match!r}. --list alone prints them all")
    if options.list:
        print("\n".join(name for cases in launches.values() for name in cases))
        return 0
    outcomes = _measure(launches, options)
    by_default = [outcome for outcome in outcomes if outcome.rule == DEFAULT]
    problems = list(tally.problems(by_default))
    print("", tally.table(outcomes), "", *tally.misplaced(by_default), *problems, sep="\n")
    if not problems:
        print("No fault missed, no false alarm, and no weak pass in fp32.")
    return 1 if problems else 0


raise SystemExit(main())
