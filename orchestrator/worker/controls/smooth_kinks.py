"""Gives ReLU and max pooling a smooth derivative, and leaves their values as they are.

Where an input lies within rounding of a kink, two correct runs take different branches, and their gradients differ by
a whole term. With a derivative that changes over a width of about 0.05, rounding moves them by rounding alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from orchestrator.worker.patches import around

_SHARPNESS = 20.0


def _ramp(inputs: torch.Tensor) -> torch.Tensor:
    return functional.softplus(inputs, _SHARPNESS)


def _leaky_ramp(inputs: torch.Tensor, negative_slope: float = 0.01) -> torch.Tensor:
    return negative_slope * inputs + (1 - negative_slope) * _ramp(inputs)


def _two_ramps(inputs: torch.Tensor, min_val: float = -1.0, max_val: float = 1.0) -> torch.Tensor:
    return _ramp(inputs - min_val) - _ramp(inputs - max_val)


def _is_trained(inputs: Any) -> bool:
    return isinstance(inputs, torch.Tensor) and inputs.requires_grad and torch.is_grad_enabled()


def _with_derivative_of(smooth: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return exact + (smooth - smooth.detach()).to(exact.dtype)


def _activation(
    smooth: Callable[..., torch.Tensor],
    settings: int,
    original: Callable[..., torch.Tensor],
    *args: Any,
    in_place: bool = False,
    **kwargs: Any,
) -> torch.Tensor:
    """`settings` is the number of arguments between the input and `inplace`."""
    if not (args and _is_trained(args[0])):
        return original(*args, **kwargs)
    inputs, *others = args
    named = {name: value for name, value in kwargs.items() if name != "inplace"}
    exact = original(inputs.detach().clone(), *others, **kwargs)
    result = _with_derivative_of(smooth(inputs.clone(), *others[:settings], **named), exact)
    return inputs.copy_(result) if in_place or kwargs.get("inplace") or any(others[settings:]) else result


def _for_each(dims: int, size: Any) -> list[int]:
    sizes = [size] if isinstance(size, int) else list(size)
    return sizes * dims if len(sizes) == 1 else sizes


def _max_pool(
    dims: int,
    original: Callable[..., Any],
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    settings = kernel_size, stride, padding, dilation, ceil_mode, return_indices
    if return_indices or not _is_trained(input):
        return original(input, *settings)
    exact, windows = original(input.detach(), *settings), input
    sizes = (_for_each(dims, size) for size in (kernel_size, stride or kernel_size, padding, dilation))
    for dim, (kernel, step, before, gap) in enumerate(zip(*sizes, strict=True), start=input.ndim - dims):
        span = gap * (kernel - 1) + 1
        after = (exact.shape[dim] - 1) * step + span - before - windows.shape[dim]
        padded = functional.pad(windows.movedim(dim, -1), (before, after), value=-math.inf)
        # A maximum over a box is one along each of its dimensions in turn, and so is its smooth form.
        scaled = padded.unfold(-1, span, step)[..., ::gap] * _SHARPNESS
        windows = (scaled.logsumexp(-1) / _SHARPNESS).movedim(-1, dim)
    return _with_derivative_of(windows, exact)


def smooth_kinks() -> None:
    for name in ("relu", "Tensor.relu"):  # which torch.nn.functional.relu calls
        around("torch", name, functools.partial(_activation, _ramp, 0))
        around("torch", f"{name}_", functools.partial(_activation, _ramp, 0, in_place=True))
    around("torch.nn.functional", "leaky_relu", functools.partial(_activation, _leaky_ramp, 1))
    around("torch.nn.functional", "hardtanh", functools.partial(_activation, _two_ramps, 2))
    for dims in (1, 2, 3):
        around("torch.nn.functional", f"max_pool{dims}d", functools.partial(_max_pool, dims))
