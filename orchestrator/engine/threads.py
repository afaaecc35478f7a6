"""The launcher's own use of torch."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The ranks need the cores, and sums must not depend on how many there are."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def import_checks() -> None:
    """Imports all that judging needs, of which torch imports much only at the first comparison."""
    import torch

    import orchestrator.engine.judging  # noqa: F401

    torch.testing.assert_close(torch.ones(1), torch.ones(1))
