"""The layouts of a number of devices that fit in their memory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.memory.accounting import Answer, Impossible, Question, answer
from orchestrator.memory.footprint import shape_of

Changes = dict[str, Any]
_MOST_TP = 8  # the GPUs of a node: beyond its links, tp is too slow to be of use
_SHORTEST_SHARD = 1024  # tokens of a row, below which cp is not worth trying
_SPLITS = ("parallelism.tp", "parallelism.cp", "estimate.pp")


@dataclass(frozen=True)
class Found:
    changes: Changes
    answer: Answer

    @property
    def overrides(self) -> list[str]:
        changes = {key.removesuffix(".name"): value for key, value in (self.changes | self.answer.assumed).items()}
        return [
            f"{key}={str(value).lower()}"
            for key, value in changes.items()
            if value != 1 or not key.startswith(("parallelism.", "estimate.pp"))
        ]


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _uneven_ends(layers: int, stages: int) -> Changes:
    """The first and last stages, which have the embedding and the head, give up what does not divide."""
    full = -(-layers // stages)
    if not (spare := full * stages - layers):
        return {}
    first, last = full - spare // 2, full - (spare + 1) // 2
    return {"estimate.first_stage_layers": first, "estimate.last_stage_layers": last} if last > 0 else {}


def _layouts(question: Question, devices: int) -> Iterator[Changes]:
    side, shape, megatron = question.spec.side, shape_of(question.spec), question.settings.accounting == "megatron"

    def values(key: str, tried: list[int]) -> list[int]:
        section, name = key.split(".")
        fixed = getattr(question.settings if section == "estimate" else side.parallelism, name)
        return [fixed] if key in question.stated else tried

    sizes = _divisors(devices)
    for tp, cp, pp, ep in itertools.product(
        values("parallelism.tp", [size for size in sizes if size <= _MOST_TP]),
        values("parallelism.cp", [size for size in sizes if size == 1 or side.train.seq_len >= size * _SHORTEST_SHARD]),
        values("estimate.pp", [size for size in sizes if size <= shape.layers] if megatron else [side.parallelism.pp]),
        values("parallelism.ep", _divisors(math.gcd(devices, shape.experts.count if shape.experts else 1))),
    ):
        data, left = divmod(devices, tp * cp * pp)
        split: Changes = {"parallelism.tp": tp, "parallelism.cp": cp, "parallelism.ep": ep}
        if megatron:
            split["estimate.pp"] = pp
            if not question.stated & {"estimate.first_stage_layers", "estimate.last_stage_layers"}:
                split |= _uneven_ends(shape.layers, pp)
            if shape.experts and tp > 1 and "estimate.etp" not in question.stated:
                split["estimate.etp"] = 1
        for shards in values("parallelism.dp_shard", [1] if megatron else _divisors(data)) if not left else ():
            for replicas in values("parallelism.dp_replicate", [data // shards]):
                if replicas * shards == data:
                    yield {"parallelism.dp_replicate": replicas, "parallelism.dp_shard": shards} | split


def _recompute_options(question: Question) -> list[Changes]:
    key, value = (
        ("train.activation_checkpointing", True)
        if question.settings.accounting == "twinrun"
        else ("estimate.recompute", "uniform")
    )
    return [{}] if key in question.stated else [{}, {key: value}]


def search(question: Question, devices: int, memory: float) -> list[Found]:
    """Each layout recomputes only if it must. Those that split the model least come first, with the most headroom."""
    found, broken, possible = [], list[Impossible](), False
    for layout in _layouts(question, devices):
        try:
            for number, option in enumerate(_recompute_options(question)):
                result = answer(question.with_keys(layout | option))
                possible = possible or result.devices == devices
                if result.devices == devices and result.estimate.peak <= memory:
                    order = number, math.prod(layout.get(key, 1) for key in _SPLITS), result.estimate.peak
                    found.append((order, Found(layout | option, result)))
                    break
        except Impossible as rule:
            broken.append(rule)
    if not possible:
        why = f"For the first: {broken[0]}" if broken else "The sizes that are set do not multiply to that number."
        raise Impossible(f"No layout of {devices} devices can exist. {why}")
    return [one for _, one in sorted(found, key=lambda item: item[0])]
