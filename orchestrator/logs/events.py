"""TensorBoard's event files, through its own reader."""

from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.logs.columns import are_the_trainers, choose_column, norm_column
from orchestrator.logs.loss_log import Log, loss_series, optional_series, unzip


def read_events(path: Path, asked: str | None) -> Log:
    """The losses in one event file, or in the folder of one run."""
    try:
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise UsageError(f"Reading {path} needs tensorboard. Install twinrun's extra of that name.") from None
    events = EventAccumulator(str(path), size_guidance={"tensors": 0}).Reload()
    tags = sorted(events.PluginTagToContent("scalars")) if "scalars" in events.ActivePlugins() else []
    if not tags:
        raise UsageError(f"{path} holds no scalars.")

    def scalars(tag: str) -> tuple[list[int], list[str]]:
        return unzip([(event.step, repr(float(make_ndarray(event.tensor_proto)))) for event in events.Tensors(tag)])

    column = choose_column(path, tags, asked)
    norm = norm_column(tags, column)
    loss, grad_norm = loss_series(path, *scalars(column)), optional_series(*scalars(norm)) if norm else None
    return Log(path, "TensorBoard events", column, loss, grad_norm, holds_means=are_the_trainers(tags))
