"""twinrun from Python. docs/python.md has an example."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator import paths
from orchestrator.config.overrides import format_override
from orchestrator.errors import UsageError
from orchestrator.report.document import EXIT_CODES
from orchestrator.report.words import explanation, has_unproven, state
from orchestrator.store import output

_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop(1)); from orchestrator.cli import program; program(int(sys.argv.pop(1)))"
)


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
            if state(pair) in ("fail", "error") or self.verdict == "pass" or has_unproven(pair):
                lines.append(f"{state(pair).upper()} {pair['name']}: {pair['reason']}")
                lines += [f"  - {finding}" for finding in explanation(pair)]
        return "\n".join([*lines, f"See {self.folder}"])


def _launch(arguments: list[str], output_dir: str | os.PathLike[str] | None) -> Report:
    """Returns the report of a launch in a process of its own, which leaves the caller's torch and signals alone.

    That process hands its result over itself, because a `result.json` in the folder may be another launch's.
    """
    if any(argument.lstrip("+").startswith("output_dir=") for argument in arguments):
        raise UsageError("Give output_dir as a keyword argument.")
    folder = Path(output_dir or output.new_folder(output.OUTPUTS / "api")).expanduser().absolute()
    with tempfile.TemporaryFile() as handed_over:
        command = [sys.executable, "-P", "-c", _PROGRAM, str(paths.PACKAGE.parent), str(handed_over.fileno())]
        done = subprocess.run(
            [*command, *arguments, format_override("output_dir", str(folder))],
            stderr=subprocess.PIPE,
            pass_fds=[handed_over.fileno()],
            text=True,
            errors="replace",
            check=False,
        )
        handed_over.seek(0)
        content = handed_over.read()
    message = done.stderr.strip().removeprefix("twinrun: ")
    if done.returncode == 2:
        output.give_up(folder)
        raise UsageError(message)
    with contextlib.suppress(json.JSONDecodeError):
        result = json.loads(content)
        if EXIT_CODES[result["verdict"]] == done.returncode:
            return Report(folder, result)
    raise RuntimeError(f"twinrun left no result in {folder}, and ended with code {done.returncode}. {message}")


def run(
    *overrides: str, config_dir: str | os.PathLike[str] | None = None, output_dir: str | os.PathLike[str] | None = None
) -> Report:
    """Launches, and waits for the verdict. Keys with several values are swept. A bad config raises UsageError."""
    own = ["--config-dir", os.fspath(config_dir)] if config_dir else []
    return _launch(["--multirun", *own, *overrides], output_dir)


def compare(
    baseline: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    candidate: str | os.PathLike[str],
    *overrides: str,
    output_dir: str | os.PathLike[str] | None = None,
) -> Report:
    """Judges two run folders or loss logs. With a list of baseline logs, the candidate is held to their spread."""
    baselines = [baseline] if isinstance(baseline, str | os.PathLike) else baseline
    sides = [str(Path(side).expanduser().absolute()) for side in (*baselines, candidate)]
    return _launch(["compare", *sides, *overrides], output_dir)
