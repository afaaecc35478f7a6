"""What the difference between two runs' updates is made of, from their sketches."""

import torch

from orchestrator.record.trace import fold

_ONE_IN = 32  # of a sketch's buckets, the most that may hold an element that Adam has blown up
_WORST_ELEMENT = 8.0  # times the typical error in an element of the gradient
_LARGEST_STEP = 2.5  # learning rates, between a step one way and a step the other


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return (rows / rows.norm(dim=1, keepdim=True)).nan_to_num(0.0)


class UpdateAnalysis:
    def __init__(self, weights: torch.Tensor, width: int, sizes: torch.Tensor, eps: float | None) -> None:
        """`weights` are the baseline's initial ones. `eps` is None for an optimizer that divides by nothing."""
        self._width = min(width, weights.shape[1])  # a golden's sketches are shorter
        self._initial = self._weights = fold(weights.double(), self._width)
        self._apart = torch.zeros_like(self._weights)
        self._sizes, self._eps = sizes.clamp(min=1), eps
        self._gradient_error = torch.zeros(len(sizes), dtype=torch.float64)

    def go_back(self) -> None:
        self._weights = self._initial

    def rejoin(self) -> None:
        """The runs have the same weights and optimizer state again."""
        self._apart, self._gradient_error = torch.zeros_like(self._apart), torch.zeros_like(self._gradient_error)

    def _dense(self, difference: torch.Tensor, rates: torch.Tensor) -> torch.Tensor:
        """The difference without what Adam can make of a gradient element that is almost zero.

        It divides such an element by `eps` at the least, so the error that it gives is bounded by the gradient's own.
        """
        if self._eps is None:
            return difference
        element_error = _WORST_ELEMENT * self._gradient_error / self._sizes.sqrt()
        most = rates.nan_to_num(0.0) * (element_error / self._eps).nan_to_num(0.0).clamp(max=_LARGEST_STEP)
        count = (self._sizes.clamp(max=self._width) // _ONE_IN).clamp(min=1)
        place = difference.abs().argsort(1, descending=True).argsort(1)
        allowed = most[:, None] * (place < count[:, None])
        return difference - difference.clamp(-allowed, allowed)

    def step(
        self, ours: torch.Tensor, theirs: torch.Tensor, rates: torch.Tensor, gradient_error: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        ours, theirs = fold(ours.double(), self._width), fold(theirs.double(), self._width)
        self._gradient_error = torch.maximum(self._gradient_error, gradient_error)  # Adam's moments remember it
        dense = self._dense(theirs - ours, rates)
        # A factor on the whole update is no decay, even where the update points along the weights.
        update = _unit(ours)
        across = self._weights - (self._weights * update).sum(1, keepdim=True) * update
        distinct = across.norm(dim=1) > 0.5 * self._weights.norm(dim=1)
        fields = {
            "dense_error": dense.norm(dim=1),
            "along_weights": (dense * _unit(across)).sum(1) * distinct,
            "drift": self._apart.norm(dim=1),
        }
        self._weights, self._apart = self._weights + ours, self._apart + theirs - ours
        return fields
