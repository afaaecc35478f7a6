"""Whether a script draws random numbers as it trains, as dropout does, and from what state."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from orchestrator.record.tensor_file import raw_bytes


def _state() -> int:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return zlib.crc32(b"".join(map(raw_bytes, states)))


def _extended(digest: int | None, before: int, after: int) -> int | None:
    return digest if before == after else zlib.crc32(f"{digest} {before} {after}".encode())


class Draws:
    """Each digest is equal in two runs that drew the same numbers."""

    def __init__(self) -> None:
        self._in_forward: int | None = None
        self._for_batches: int | None = None
        self._module: str | None = None  # the first that drew any
        self._last: int | None = None
        self._forward_under_way = False

    def forward_begins(self) -> None:
        if not self._forward_under_way:
            before, self._last, self._forward_under_way = self._last, _state(), True
            if before is not None:
                self._for_batches = _extended(self._for_batches, before, self._last)

    def backward_begins(self) -> None:
        if self._forward_under_way and self._last is not None:
            before, self._last, self._forward_under_way = self._last, _state(), False
            self._in_forward = _extended(self._in_forward, before, self._last)

    @contextlib.contextmanager
    def watching(self, module: str) -> Iterator[None]:
        before = _state()
        yield
        if _state() != before:
            self._module = self._module or module or "the model"

    def summary(self) -> dict[str, Any]:
        return {
            "random_draws": self._in_forward,
            "random_batches": self._for_batches,
            "first_random_module": self._module,
        }
