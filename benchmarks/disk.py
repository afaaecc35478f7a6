"""python -m benchmarks.disk: what a pair of 1,000 steps leaves in its output folder."""

import tempfile
from pathlib import Path

from benchmarks.sweep import PAIR, twinrun
from orchestrator.record import files
from orchestrator.store import output

STEPS = 1000


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        _, _, folder = twinrun(Path(name), "cache", *PAIR, f"train.steps={STEPS}")
        runs = len(list(folder.rglob(files.MANIFEST)))
        baseline = _megabytes(folder / "runs" / "baseline" / files.PROBE)
        report = (folder / output.REPORT).stat().st_size / 1e6
        print("| runs | the whole folder | one run's record | report.html |\n|---|---|---|---|")
        print(f"| {runs} | {_megabytes(folder):.0f} MB | {baseline:.0f} MB | {report:.2f} MB |")


if __name__ == "__main__":
    main()
