"""Keeps CUDA out of a fork server, and proves that the ranks which it forks can start it."""

import json
import os
import traceback
from collections.abc import Callable
from typing import Any


def in_child(function: Callable[[], Any]) -> Any:
    """What the function returns in a forked process, so that nothing that it starts stays in this one."""
    source, sink = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with os.fdopen(sink, "w") as pipe:
                try:
                    json.dump({"value": function()}, pipe)
                except Exception as error:
                    json.dump({"error": "".join(traceback.format_exception_only(error)).strip()}, pipe)
        finally:
            os._exit(0)
    os.close(sink)
    with os.fdopen(source) as pipe:
        answer = json.loads(pipe.read() or '{"error": "the process died"}')
    os.waitpid(child, 0)
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer["value"]


def _use_cuda() -> None:
    import torch

    given = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    if torch.ones(2, device="cuda").sum().item() != 2:
        raise RuntimeError("a kernel gave a wrong sum")
    if torch.cuda.device_count() != given:
        raise RuntimeError(f"it sees {torch.cuda.device_count()} GPUs, and was given {given}")


def cuda_obstacle() -> str | None:
    """Why a forked process cannot work on the GPUs that the environment names; None if one has just done so."""
    try:
        in_child(_use_cuda)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None
