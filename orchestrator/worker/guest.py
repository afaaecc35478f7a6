"""A process that a fork server forks for the launcher, which so has the use of torch without importing it."""

import gc
import os
from multiprocessing.connection import Connection
from typing import NoReturn


def serve_launcher(descriptor: int) -> NoReturn:
    """Receives an object, and then answers each call of one of its methods with a value or an exception.

    A later launch sends an object of its own, which takes the first one's place.
    """
    try:
        gc.freeze()
        gc.enable()
        launcher = Connection(descriptor)
        answer: tuple[object, Exception | None]
        while True:
            message = launcher.recv()
            if not isinstance(message, tuple):
                servant = message
                servant.prepare()
                continue
            method, arguments = message
            try:
                answer = getattr(servant, method)(*arguments), None
            except Exception as error:
                answer = None, error
            launcher.send(answer)
    finally:
        os._exit(0)  # a launcher that loses its guest does the work itself
