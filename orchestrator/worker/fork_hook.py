"""A fork server imports this to make each of its ranks a subreaper.

Whatever a rank starts then stays under it while it lives. So an orphan that reaches the server's own subreaper
is that of a rank which has ended, and killing it harms no run that is still going.
"""

import os

from orchestrator.worker.subreaper import adopt_orphans

_SERVER = os.getpid()


def _adopt_if_rank() -> None:
    if os.getppid() == _SERVER:
        adopt_orphans()


os.register_at_fork(after_in_child=_adopt_if_rank)
