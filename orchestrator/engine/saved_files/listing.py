"""The files that a script has saved, under names that are the same in each run that saves them."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from orchestrator.record import files
from orchestrator.record.run import Run
from orchestrator.worker.overlay.view import COPIED

_TIME = re.compile(
    r"""(?<![0-9]) (?: 20\d\d [-_.]? [01]\d [-_.]? [0-3]\d (?: [-_T/\ ]{0,2} [0-2]\d (?:[-_:.hm]? [0-5]\d){1,2} )?
                     | [A-Z][a-z]{2}[0-3]\d _ [0-2]\d (?:-[0-5]\d){2}
                     | [0-2]\d (?:[-:][0-5]\d){2}
                     | [12]\d{9} (?:\d{3}){0,3} ) (?: [-_.]\d{6,9} | \.\d+ )? (?![0-9])""",
    re.VERBOSE,
)


def layer_files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The files and links that a run has made outside its folder, as they lie inside it."""
    for parent, _, names in os.walk(folder / files.WRITTEN_FILES):
        for name in names:
            yield Path(parent, name), Path(parent, name).lstat()


def _own_folders(folder: Path) -> list[Path]:
    """The run's working folder and those of its code, the deepest first. The other side's may lie elsewhere."""
    spec = Run(folder=folder).spec
    started_in = Path(os.fsdecode((folder / files.STARTED_IN).read_bytes()))
    search_path = filter(None, spec.side.env.get("PYTHONPATH", "").split(os.pathsep))
    code = [Path(spec.side.recipe.path).resolve().parent] if spec.side.recipe.path else []
    found = [started_in, *code, *((started_in / entry).resolve() for entry in search_path)]
    return sorted(found, key=lambda path: -len(path.parts))


def _is_unchanged(meant: Path, status: os.stat_result) -> bool:
    """Whether a file was copied because it was opened for writing, and was then only read."""
    if not (status.st_mode & COPIED and meant.is_file()):
        return False
    return (meant.stat().st_mtime_ns, meant.stat().st_size) == (status.st_mtime_ns, status.st_size)


def _written_elsewhere(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    layer = sorted(layer_files(folder))
    own_folders = _own_folders(folder) if layer else []
    for path, status in layer:
        meant = "/" / path.relative_to(folder / files.WRITTEN_FILES)
        if stat.S_ISREG(status.st_mode) and not (path.name.startswith(".") or _is_unchanged(meant, status)):
            names = [f"./{meant.relative_to(own)}" for own in own_folders if meant.is_relative_to(own)]
            found[names[0] if names and names[0] not in found else str(meant)] = path
    return found


def saved_files(folder: Path) -> dict[str, Path]:
    """A name in `{output_dir}` is relative to it. Any other begins with `./` or `/`.

    Of the files whose names differ only in a date or a time, the latest stands for them all.
    """
    output, found = folder / files.SCRIPT_OUTPUT, {}
    for path in output.rglob("*"):
        name = path.relative_to(output)
        if path.is_file() and not any(part.startswith(".") for part in name.parts):
            found[name.as_posix()] = path
    found |= _written_elsewhere(folder)
    named: dict[str, Path] = {}
    for given, path in sorted(found.items(), key=lambda item: (item[1].stat().st_mtime_ns, item[0]), reverse=True):
        general = _TIME.sub("TIME", given)
        named[general if general not in named else f"{given} of {folder.name}"] = path
    return dict(sorted(named.items()))
