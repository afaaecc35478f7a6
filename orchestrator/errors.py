"""The exception for a user's mistake."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad config or usage. The message names the cause and the mend, and is shown with no traceback."""


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest of the known names, or lists them when none is near."""
    spelt = {other.lower(): other for other in sorted(known)}
    if nearest := difflib.get_close_matches(name.lower(), spelt, n=1, cutoff=0.6):
        return f"Did you mean {prefix}{spelt[nearest[0]]}?"
    return f"Choose from: {', '.join(spelt.values())}."


class Stopped(KeyboardInterrupt):
    """The launcher was told to end by something other than Ctrl-C. Its message says how to go on."""
