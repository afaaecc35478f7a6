"""Whether forward passes draw random numbers, as dropout does, and from what state."""

import contextlib
import zlib
from collections.abc import Iterator

import torch

from orchestrator.record.tensors import raw_bytes


def _state() -> int:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return zlib.crc32(b"".join(map(raw_bytes, states)))


class Draws:
    def __init__(self) -> None:
        self.digest: int | None = None  # equal in two runs that drew the same numbers
        self.module: str | None = None  # the first that drew any

    @contextlib.contextmanager
    def watching(self, name: str, *, outermost: bool) -> Iterator[None]:
        before = _state()
        yield
        if (after := _state()) != before:
            self.module = self.module or name or "the model"
            if outermost:
                self.digest = zlib.crc32(f"{self.digest} {before} {after}".encode())
