"""A memory estimate, on the terminal and as `estimate.json`."""

import dataclasses
from typing import Any

from rich.console import Console
from rich.text import Text

from orchestrator.config.schema import Estimating
from orchestrator.memory.accounting import Answer, Question
from orchestrator.memory.estimate import KINDS, Stage
from orchestrator.memory.search import Found
from orchestrator.memory.shape import Shape
from orchestrator.report.console import print_rows, size
from orchestrator.wording import plural

FORMAT_VERSION = 1
_MOST_LAYOUTS = 15
_RESERVE = "Tensors only: the allocator's reserve, the CUDA context and NCCL's own buffers come on top."


def _stage_document(stage: Stage) -> dict[str, Any]:
    return {
        "total_bytes": stage.total,
        **{f"{kind}_bytes": stage.at_peak[kind] for kind in KINDS},
        "peak": stage.when,
        "micro_batches_in_flight": stage.micro_batches_in_flight,
        "modules": [
            {f"{key}_bytes" if key in KINDS else key: value for key, value in dataclasses.asdict(module).items()}
            for module in stage.modules
        ],
    }


def estimate_document(shape: Shape, settings: Estimating, answer: Answer | None) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "accounting": settings.accounting,
        "family": shape.family,
        "parameters": {"total": shape.parameters, "active": shape.active_parameters},
        "devices": answer.devices if answer else settings.devices,
        "micro_batch": answer.micro_batch if answer else None,
        "peak_bytes": answer.estimate.peak if answer else None,
        "stages": [_stage_document(stage) for stage in answer.estimate.stages] if answer else [],
    }


def _headroom(settings: Estimating, answer: Answer) -> int:
    return round((settings.device_gb or 0) * 2**30) - answer.estimate.peak


def search_document(shape: Shape, settings: Estimating, found: list[Found]) -> dict[str, Any]:
    """Its stages are those of the first layout."""
    layouts = [
        {
            "overrides": one.overrides,
            "peak_bytes": one.answer.estimate.peak,
            "headroom_bytes": _headroom(settings, one.answer),
        }
        for one in found
    ]
    return estimate_document(shape, settings, found[0].answer if found else None) | {"layouts": layouts}


def _show_heading(console: Console, shape: Shape, question: Question) -> None:
    train, launched = question.spec.side.train, question.settings.accounting == "twinrun"
    active = f" ({shape.active_parameters:,} active)" if shape.experts else ""
    how = f"as twinrun launches it, in {train.precision}" if launched else "by Megatron's accounting, in bf16"
    heading = f"{shape.family}: {shape.parameters:,} parameters{active}, rows of {train.seq_len:,} tokens, {how}"
    console.print(heading, style="bold", soft_wrap=True)


def _show_modules(console: Console, number: int, stage: Stage) -> None:
    console.print(f"\nEach module of stage {number}, with what it keeps from a micro-batch if it is not checkpointed:")
    rows: list[tuple[Text | str, ...]] = [("module", "count", "parameters", *KINDS[:4])]
    for module in stage.modules:
        sizes = (size(getattr(module, kind)) for kind in KINDS[:4])
        rows.append((module.name, str(module.count), f"{module.parameters:,}", *sizes))
    print_rows(console, rows)


def show_estimate(console: Console, shape: Shape, question: Question, answer: Answer) -> None:
    _show_heading(console, shape, question)
    assumed = " ".join(f"{key.removesuffix('.name')}={value}" for key, value in answer.assumed.items())
    console.print(
        f"{plural(answer.devices, 'device')}, {plural(answer.micro_batch, 'row')} in a micro-batch"
        + (f", taking {assumed}" if assumed else "")
        + ". On each, at its peak:"
    )
    rows: list[tuple[Text | str, ...]] = [("stage", *KINDS, "total", "when")]
    for number, stage in enumerate(answer.estimate.stages):
        in_flight = stage.micro_batches_in_flight
        when = stage.when + (f", with {in_flight:.3g} micro-batches in flight" if in_flight > 1 else "")
        rows.append(
            (str(number), *(size(stage.at_peak[kind]) for kind in KINDS), Text(size(stage.total), "bold"), when)
        )
    print_rows(console, rows)
    for number, stage in enumerate(answer.estimate.stages) if question.settings.modules else ():
        _show_modules(console, number, stage)
    if question.settings.device_gb:
        left = _headroom(question.settings, answer)
        console.print(f"It fits, with {size(left)} to spare." if left >= 0 else f"It does not fit, by {size(-left)}.")
    console.print(_RESERVE)


def show_search(console: Console, shape: Shape, question: Question, found: list[Found]) -> None:
    _show_heading(console, shape, question)
    settings = question.settings
    devices = f"{plural(settings.devices or 0, 'device')} of {settings.device_gb:g} GiB"
    if not found:
        console.print(f"No layout fits {devices}. Try more devices, shorter rows, or fewer fixed keys.")
        return
    console.print(f"{plural(len(found), 'layout')} of {devices} fit. The simplest come first:")
    rows: list[tuple[Text | str, ...]] = [("peak", "headroom", "overrides")]
    for one in found[:_MOST_LAYOUTS]:
        rows.append((size(one.answer.estimate.peak), size(_headroom(settings, one.answer)), " ".join(one.overrides)))
    print_rows(console, rows)
    for number, stage in enumerate(found[0].answer.estimate.stages) if settings.modules else ():
        _show_modules(console, number, stage)
    console.print(_RESERVE)
