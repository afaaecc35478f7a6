"""Where in a user's own code an error arose, and what else would stop the script."""

import ast
import contextlib
import importlib.util
import traceback
from pathlib import Path

from orchestrator.installed import is_installed

_TWINRUN = Path(__file__).parents[1]
_LAST_FRAMES = 4


def _is_users(frame: traceback.FrameSummary, script: str) -> bool:
    """Whether it is in the script, or in code beside it that is no installed library."""
    path = Path(frame.filename)
    is_library = path.is_relative_to(_TWINRUN) or is_installed(path)
    return frame.filename == script or (path.is_relative_to(Path(script).resolve().parent) and not is_library)


def own_line(error: BaseException, script: str) -> str | None:
    """The last line of the user's code on the way to the error."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame, script)]
    return f"line {own[-1].lineno} of {Path(own[-1].filename).name}" if own else None


def own_traceback(error: BaseException, script: str) -> str | None:
    """The traceback from the user's code on, with no frame of twinrun's and only the last of a library's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [place for place, frame in enumerate(frames) if _is_users(frame, script)]
    if not own:
        return None
    beyond = [frame for frame in frames[own[-1] + 1 :] if not Path(frame.filename).is_relative_to(_TWINRUN)]
    shown = [*(frames[place] for place in own[-_LAST_FRAMES:]), *beyond[-2:]]
    lines = *traceback.format_list(shown), *traceback.format_exception_only(error)
    return "".join(("Traceback (most recent call last):\n", *lines))


def _imported_packages(script: str) -> list[str]:
    """Those that the script imports whatever happens."""
    names = []
    for statement in ast.parse(Path(script).read_bytes()).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
    return list(dict.fromkeys(name.partition(".")[0] for name in names))


def other_missing_packages(error: BaseException, script: str) -> str | None:
    """A sentence on the imports that would fail next."""
    if not isinstance(error, ModuleNotFoundError):
        return None
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        others = (name for name in _imported_packages(script) if name != error.name)
        if missing := [name for name in others if importlib.util.find_spec(name) is None]:
            return f"This Python also lacks {', '.join(missing)}, which the script imports."
    return None
