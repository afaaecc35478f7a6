"""What the tracker needs to know of a framework. An adapter overrides the hooks in which its framework is special."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

from orchestrator.record.observed import ModelFacts

if TYPE_CHECKING:
    from orchestrator.worker.model_view import ModelView


@dataclass(frozen=True)
class Stretch:
    """The elements of a whole, flattened tensor that start at `offset`."""

    values: torch.Tensor
    offset: int
    whole: int


# A rank's part of a tensor: all of it, a DTensor, or a stretch.
Share = torch.Tensor | Stretch


class Parameter(Protocol):
    """One of the model's parameters, however this rank holds it. Reading it must not communicate."""

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def holder(self) -> torch.Tensor:
        """The tensor that the optimizer was given for it."""

    def weight(self) -> Share: ...

    def gradient(self) -> Share | None: ...

    def state(self, value: torch.Tensor) -> Share:
        """This parameter's part of one entry of the optimizer's state for `holder`."""


# For each module, by field. None hides a field that is the framework's own and not the model's.
Parameters = dict[torch.nn.Module, dict[str, Parameter | None]]


class Adapter:
    # The framework's own functions that clip gradients, each as a module and a name.
    clip_functions: tuple[tuple[str, str], ...] = ()

    def wrapped_field(self, module: torch.nn.Module) -> str | None:
        """The field that holds what this module wraps, if it is one of the framework's wrappers."""
        return None

    def unreadable(self, root: torch.nn.Module) -> str | None:
        """The name of a way of sharding that this model uses and the adapter cannot read. The run then ends."""
        return None

    def parameters(self, root: torch.nn.Module) -> Parameters:
        """The parameters that the framework holds otherwise than as tensors of their modules."""
        return {}

    def trains(self, root: torch.nn.Module) -> bool:
        """Whether the framework trains this model through an optimizer that holds none of the model's own tensors."""
        return False

    def units(self, root: torch.nn.Module) -> list[torch.nn.Module]:
        """The modules whose parameters are gathered together, the outermost first."""
        return []

    def describe(self, model: "ModelView", facts: ModelFacts) -> None:
        """Fills in what the framework's live state says of the layout."""

    def weights_written(self, root: torch.nn.Module) -> None:
        """Renews the copies that the passes use, since a control has changed the weights. Every rank calls it."""

    def reduces_gradients(self, root: torch.nn.Module) -> bool:
        """Whether the next backward pass will reduce its gradients across ranks."""
        return False
