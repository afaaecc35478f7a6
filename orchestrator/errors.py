"""The exception for a user's mistake."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad config or usage. The message names the cause and the mend, and is shown with no traceback."""


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest of the known names, or lists them when none is near."""
    spelt = {other.lower(): other for other in sorted(known)}
    typed = name.lower()

    def likeness(other: str) -> tuple[float, bool]:
        """Of two that are equally near, the one that begins as the name does is the likelier."""
        return difflib.SequenceMatcher(None, other, typed).ratio(), other[:1] == typed[:1]

    if near := difflib.get_close_matches(typed, spelt, cutoff=0.6):
        return f"Did you mean {prefix}{spelt[max(near, key=likeness)]}?"
    return f"Choose from: {', '.join(spelt.values())}."


class Stopped(KeyboardInterrupt):
    """The launcher was told to end by something other than Ctrl-C. Its message says how to go on."""
