"""Weights that have the same values on both sides, and are held in other types."""

from orchestrator.record.trace import ModelTensors


def other_types(ours: ModelTensors, theirs: ModelTensors) -> str | None:
    """A sentence on the trained tensors whose types differ, if any do."""
    shared = [name for name, tensor in ours.parameters.items() if tensor.trainable and name in theirs.parameters]
    differing = [name for name in shared if ours.parameters[name].dtype != theirs.parameters[name].dtype]
    if not differing:
        return None
    first, some = differing[0], f"{len(differing)} of {len(shared)}"
    which = "its weights" if differing == shared else f"{some} weights, such as {first},"
    our_type, their_type = ours.parameters[first].dtype, theirs.parameters[first].dtype
    return f"the candidate holds {which} in {their_type} and the baseline in {our_type}"
