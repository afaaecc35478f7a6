"""A port for a run's ranks to meet on."""

import contextlib
import random
import socket


def free_port(taken: set[int]) -> int:
    """Below the range from which the kernel gives ports to connections, so none can take it meanwhile."""
    for port in random.SystemRandom().sample(range(15000, 32000), 200):
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            if port not in taken:
                return port
    raise OSError("There is no free port between 15000 and 32000")
