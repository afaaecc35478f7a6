"""Lines on the standard error about things that were passed over, and that change no verdict."""

import contextlib
import sys


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"twinrun: {message}", file=sys.stderr)
