"""The exception for a user's mistake."""

import difflib
import os
from collections.abc import Iterable


class UsageError(Exception):
    """Bad config or usage. The message names the cause and the mend, and is shown with no traceback."""


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest of the known names, or lists them when none is near."""
    spelt = {other.lower(): other for other in sorted(known)}
    typed = name.lower()

    def likeness(other: str) -> tuple[float, int]:
        """Of two that are equally near, the one that begins as the name does is the likelier."""
        common_start = os.path.commonprefix([other, typed])  # noqa: RUF071
        return difflib.SequenceMatcher(None, other, typed).ratio(), len(common_start)

    if near := difflib.get_close_matches(typed, spelt, cutoff=0.6):
        return f"Did you mean {prefix}{spelt[max(near, key=likeness)]}?"
    return f"Choose from: {', '.join(spelt.values())}."


class Stopped(KeyboardInterrupt):
    """The launcher was told to end by something other than Ctrl-C. Its message says how to go on."""
