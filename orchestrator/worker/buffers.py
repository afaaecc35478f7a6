"""The buffers that training changes, such as BatchNorm's running statistics."""

from collections.abc import Collection

import torch
from torch.nn.parameter import is_lazy

from orchestrator.worker.model_view import ModelView
from orchestrator.worker.probe.shards import summarise

_KEPT = 8  # numbers for each buffer


@torch.no_grad()
def buffer_sketches(model: ModelView) -> dict[str, list[float]]:
    found = {}
    for module, name in model.module_names.items():
        for field, buffer in module._buffers.items():
            saved = field not in getattr(module, "_non_persistent_buffers_set", ())
            if saved and buffer is not None and not (is_lazy(buffer) or buffer.is_meta or buffer.is_complex()):
                sketch = summarise(buffer.nan_to_num(0.0, 0.0, 0.0), hashed=False).summary.sketch.tolist()
                found[f"{name}.{field}".lstrip(".")] = [sum(sketch[start::_KEPT]) for start in range(_KEPT)]
    return found


def added_up(sketches: dict[str, list[float]], names: Collection[str]) -> list[float]:
    """One sketch of all these buffers."""
    return [sum(sketches[name][place] for name in names if name in sketches) for place in range(_KEPT)]
