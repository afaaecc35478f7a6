"""The command line, and the exit codes."""

import argparse
import contextlib
import dataclasses
import io
import itertools
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from orchestrator.errors import Stopped, UsageError, suggest
from orchestrator.secrets import Secrets, filtered_terminal

if TYPE_CHECKING:
    from rich.console import Console

    from orchestrator.engine.result import Result

USAGE, NO_VERDICT, INTERRUPTED = 2, 3, 130
_GO_ON = "The same command will run only what is missing."
_COMMANDS = {
    "list": "print the built-in experiments and suites",
    "plan": "show what would run and write its config files; start nothing",
    "compare": "BASELINE... CANDIDATE: judge two run folders, or loss logs",
    "bisect": "find the commit or the release at which a pair goes wrong",
    "shrink": "DIR: cut a failing pair down, and write a repro of it",
    "estimate": "estimate the memory for each device, or find the layouts that fit",
    "status": "DIR: show the state of an earlier launch",
    "collect": "DIR: finish an earlier launch, and judge it",
    "cancel": "DIR: stop an earlier launch's jobs",
}
_BISECT_FLAGS = ("repo", "package", "good", "bad", "baseline_only")
_EPILOG = """commands:
  (none)   train both sides, compare them, and write the reports
{commands}

examples:
  twinrun +experiment=cp_equivalence
  twinrun +experiment=cp_equivalence data.padding=left
  twinrun +experiment=script recipe.path=train.py train.steps=3 candidate.recipe.args=--fused
  twinrun candidate.parallelism.tp=2 model=smollm_135m model.overrides.num_hidden_layers=2 --cfg job
  twinrun +suite=smoke
  twinrun bisect --repo . --good v1.2 --bad main +experiment=script recipe.path=train.py
  twinrun -m +experiment=cp_equivalence candidate.parallelism.dp_shard=1,2 candidate.parallelism.cp=1,2,4

The baseline trains without the feature, and the candidate with it. A plain KEY sets both sides;
baseline.KEY and candidate.KEY set one. `--cfg job` shows every key.
`python launch.py` and `twinrun` are the same program.

exit codes: 0 pass, 1 fail, 2 bad config or usage, 3 no verdict, 4 pending (status), 130 interrupted
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="twinrun",
        usage="%(prog)s [COMMAND] [FLAG ...] [KEY=VALUE ...]",
        description="Trains with and without a feature, and says whether and where the two runs differ.",
        epilog=_EPILOG.format(commands="\n".join(f"  {name:<9}{text}" for name, text in _COMMANDS.items())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over keys that are given several values")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the composed config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="accepted for Hydra's sake: --cfg always resolves")
    parser.add_argument(
        "-cd", "--config-dir", type=Path, metavar="DIR", help="a folder with your own experiment/NAME.yaml or suite/"
    )
    parser.add_argument("--pair", metavar="NAME", help="for `shrink`: the pair, if several failed")
    parser.add_argument(
        "--column", action="append", default=[], metavar="NAME", help="for `compare`: the loss's column"
    )
    parser.add_argument(
        "--pattern",
        action="append",
        default=[],
        metavar="REGEX",
        help="for `compare`: a regular expression with the groups step and loss, which reads a log's lines",
    )
    bisect = parser.add_argument_group("flags of `bisect`")
    bisect.add_argument("--repo", type=Path, metavar="DIR", help="search this git repository's commits")
    bisect.add_argument("--package", metavar="NAME", help="or search this package's releases")
    bisect.add_argument("--good", metavar="REV", help="a commit or a version from before the change")
    bisect.add_argument("--bad", metavar="REV", help="one from after it")
    bisect.add_argument("--baseline-only", action="store_true", help="find where the pair's baseline changes")
    return parser


def _split_command(words: list[str]) -> tuple[str | None, list[str]]:
    if not words or "=" in words[0] or words[0].startswith("~"):
        return None, words
    if words[0] not in _COMMANDS:
        hint = suggest(words[0], _COMMANDS)
        raise UsageError(f"Unknown command {words[0]!r}. {hint} To run an experiment: +experiment=NAME.")
    return words[0], words[1:]


def _is_path(word: str) -> bool:
    """Whether a word after `compare` names a run or a log, and is no override."""
    return "=" not in word or Path(word).exists()


def _show(result: "Result", console: "Console", result_descriptor: int | None = None) -> int:
    """Returns the verdict's exit code."""
    from orchestrator.report.document import EXIT_CODES, to_document
    from orchestrator.report.terminal import show_result

    show_result(console, result)
    if result_descriptor is not None:
        with os.fdopen(result_descriptor, "w", encoding="ascii") as caller:
            json.dump(to_document(result), caller)
    return EXIT_CODES[result.verdict]


def _run_on_folder(command: str, words: list[str]) -> int:
    from orchestrator.commands import collect
    from orchestrator.report.console import make_console
    from orchestrator.report.document import EXIT_CODES

    if len(words) != 1:
        raise UsageError(f"`{command}` takes one folder: a launch's output_dir.")
    folder, console = Path(words[0]).expanduser(), make_console()
    if command == "status":
        return EXIT_CODES[collect.status(folder, console)]
    if command == "cancel":
        _show(collect.cancel(folder, console), console)
        return 0
    return _show(collect.collect(folder, console), console)


def _shrink(words: list[str], pair: str | None) -> int:
    from orchestrator.commands.shrink.command import shrink
    from orchestrator.config.composer import HydraComposer
    from orchestrator.report.console import make_console

    if not words or not _is_path(words[0]):
        raise UsageError("`shrink` takes a folder first: the output_dir of a launch that failed.")
    return 0 if shrink(Path(words[0]).expanduser(), pair, words[1:], HydraComposer(), make_console()) else NO_VERDICT


def _program(config_dir: Path | None) -> tuple[str, ...]:
    """How a command line that repeats a part of this launch starts."""
    program = ("python", sys.argv[0]) if Path(sys.argv[0]).name == "launch.py" else ("twinrun",)
    return (*program, "--config-dir", str(config_dir)) if config_dir else program


def _run(arguments: Sequence[str], secrets: Secrets, result_descriptor: int | None) -> int:
    options = _parser().parse_intermixed_args(arguments)
    command, words = _split_command(options.words)
    if command != "bisect" and any(getattr(options, name) for name in _BISECT_FLAGS):
        raise UsageError("--repo, --package, --good, --bad and --baseline-only are for `bisect`.")
    if options.pair is not None and command != "shrink":
        raise UsageError("--pair is for `shrink`.")
    # Imported here, so that --help answers at once.
    if command in ("status", "collect", "cancel"):
        return _run_on_folder(command, words)
    if command == "shrink":
        return _shrink(words, options.pair)
    from orchestrator.commands.plan import plan_only
    from orchestrator.commands.run import launch
    from orchestrator.config.catalog import Catalog
    from orchestrator.config.overrides import parse_overrides
    from orchestrator.config.request import build_request
    from orchestrator.config.suite import build_launch
    from orchestrator.plan.write import to_yaml
    from orchestrator.report.console import make_console, print_rows

    catalog, console = Catalog(options.config_dir), make_console()
    if command == "list":
        if words:
            raise UsageError(f"`list` takes no {words[0]!r}.")
        suites = {f"+suite={name}": text for name, text in catalog.descriptions("suite").items()}
        print_rows(console, list((catalog.descriptions("experiment") | suites).items()), indent=0)
        return 0
    if (options.column or options.pattern) and command != "compare":
        raise UsageError("--column and --pattern are for `compare`.")
    if command == "compare":
        from orchestrator.commands.compare import check_keys, compare
        from orchestrator.store.given_runs import refuse_damaged_specs

        sides = [Path(word).expanduser() for word in itertools.takewhile(_is_path, words)]
        if len(sides) < 2:
            raise UsageError("`compare` takes two run folders or loss logs, the baseline first.")
        overrides = parse_overrides(words[len(sides) :], multirun=False)
        check_keys([override.key for override in overrides])
        request = dataclasses.replace(build_request(overrides, catalog), name="compare", program=_program(None))
        for side in sides:
            refuse_damaged_specs(side)
        return _show(compare(sides, options.column, options.pattern, request), console, result_descriptor)
    request = build_launch(parse_overrides(words, multirun=options.multirun), catalog)
    for point in request.points:
        secrets.learn_variables(point.baseline.env)
        secrets.learn_variables(point.candidate.env)
    if options.cfg:
        print(to_yaml(request.document), end="")
        return 0
    if command == "bisect":
        from orchestrator.commands.bisect.command import Flags, bisect

        request = dataclasses.replace(request, program=_program(options.config_dir))
        flags = Flags(*(getattr(options, name) for name in _BISECT_FLAGS))
        return 0 if bisect(flags, request, console).first_bad else NO_VERDICT
    if command == "estimate":
        from orchestrator.commands.estimate import estimate

        estimate(dataclasses.replace(request, name="estimate"), console)
        return 0
    if command == "plan":
        plan_only(request, console)
        return 0
    result = launch(dataclasses.replace(request, program=_program(options.config_dir)), console)
    return _show(result, console, result_descriptor) if result else 0


def _stop(*_: object) -> NoReturn:
    raise Stopped


def program(result_descriptor: int | None = None) -> NoReturn:
    """Exits with `main`'s code, and skips the interpreter's teardown, which takes half a second with torch."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cron's locale may know only ASCII
    code = main(result_descriptor=result_descriptor)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


def main(arguments: Sequence[str] | None = None, *, result_descriptor: int | None = None) -> int:
    """Returns the exit code. No exception escapes, since Python's own code for one is 1, which would read as `fail`.

    The API gives a file descriptor, to which the launch's result is written too.
    """
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(stop, _stop)
    arguments, secrets = sys.argv[1:] if arguments is None else arguments, Secrets()
    secrets.learn_arguments(arguments)
    with filtered_terminal(secrets):
        return _exit_code(arguments, secrets, result_descriptor)


def _exit_code(arguments: Sequence[str], secrets: Secrets, result_descriptor: int | None) -> int:
    try:
        return _run(arguments, secrets, result_descriptor)
    except UsageError as error:
        print(f"twinrun: {error}", file=sys.stderr)
        return USAGE
    except KeyboardInterrupt as stop:
        with contextlib.suppress(OSError):  # the terminal may have gone
            print(f"\ntwinrun: interrupted. {str(stop) or _GO_ON}", file=sys.stderr)
        return INTERRUPTED
    except OSError as error:
        print(f"twinrun: no verdict: {error}", file=sys.stderr)
        return NO_VERDICT
    except Exception:
        sys.stderr.write(traceback.format_exc())  # in one piece, since a secret may have several lines
        print("twinrun: no verdict: the error above is a bug in twinrun.", file=sys.stderr)
        return NO_VERDICT
