"""twinrun from Python. docs/scripts.md has an example."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator import paths
from orchestrator.config.overrides import format_value
from orchestrator.errors import UsageError
from orchestrator.record import files
from orchestrator.report.words import state
from orchestrator.store import output

_PROGRAM = "import sys; sys.path.append(sys.argv.pop(1)); from orchestrator.cli import program; program()"


@dataclass(frozen=True)
class Report:
    """What a launch found. `result` is its `result.json`."""

    folder: Path
    result: dict[str, Any]

    @property
    def verdict(self) -> str:
        return self.result["verdict"]

    @property
    def pairs(self) -> list[dict[str, Any]]:
        return self.result["pairs"]

    def assert_passed(self) -> None:
        """Raises AssertionError with the diagnosis of each pair that failed or has no verdict."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if self.verdict != "pass":
            raise AssertionError(str(self))

    def __str__(self) -> str:
        lines = []
        for pair in self.pairs:
            if state(pair) in ("fail", "error") or self.verdict == "pass":
                lines.append(f"{state(pair).upper()} {pair['name']}: {pair['reason']}")
                lines += [f"  - {finding}" for finding in pair["diagnosis"][1:]]
        return "\n".join([*lines, f"See {self.folder}"])


def _launch(arguments: list[str], output_dir: str | os.PathLike[str] | None) -> Report:
    """In a process of its own, which leaves the caller's torch, Hydra and signals alone."""
    if any(argument.lstrip("+").startswith("output_dir=") for argument in arguments):
        raise UsageError("Give output_dir as a keyword argument.")
    folder = (
        Path(output_dir).expanduser().absolute() if output_dir else output.new_folder(output.OUTPUTS / "api").absolute()
    )
    command = [sys.executable, "-P", "-c", _PROGRAM, str(paths.PACKAGE.parent)]
    done = subprocess.run(
        [*command, *arguments, f"output_dir={format_value(str(folder))}"],
        stderr=subprocess.PIPE,
        text=True,
        check=False,
    )
    message = done.stderr.strip().removeprefix("twinrun: ")
    if done.returncode == 2:
        raise UsageError(message)
    if done.returncode not in (0, 1, 3) or not (folder / output.RESULT).exists():
        raise RuntimeError(f"twinrun left no result in {folder}. {message}")
    return Report(folder, files.read_json(folder / output.RESULT))


def run(
    *overrides: str, config_dir: str | os.PathLike[str] | None = None, output_dir: str | os.PathLike[str] | None = None
) -> Report:
    """Launches, and waits for the verdict. Keys with several values are swept. A bad config raises UsageError."""
    own = ["--config-dir", os.fspath(config_dir)] if config_dir else []
    return _launch(["--multirun", *own, *overrides], output_dir)


def compare(
    baseline: str | os.PathLike[str],
    candidate: str | os.PathLike[str],
    *overrides: str,
    output_dir: str | os.PathLike[str] | None = None,
) -> Report:
    """Judges two run folders or loss logs."""
    sides = [str(Path(side).expanduser().absolute()) for side in (baseline, candidate)]
    return _launch(["compare", *sides, *overrides], output_dir)
