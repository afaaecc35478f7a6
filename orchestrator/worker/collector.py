"""Keeps Python's garbage collector away from the objects of large imports, which are never garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """The collector also skips these objects afterwards, which leaves a forked process's pages shared."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
