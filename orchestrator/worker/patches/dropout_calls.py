"""Sets the rate to zero in each function that applies dropout: torch's own, its attention, and FlashAttention.

torch's layers and `torch.nn.functional` all end in these, so they stay as they are, for TorchScript to read.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from orchestrator.worker.patches import around
from orchestrator.worker.patches.imports import when_imported
from orchestrator.worker.patches.torch_functions import around_each

_KINDS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_DROPOUTS = (*_KINDS, *(f"{kind}_" for kind in _KINDS))
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# The place of `dropout_p` among each function's arguments.
_FLASH_ATTENTION = {
    "flash_attn_qkvpacked_func": 1,
    "flash_attn_kvpacked_func": 2,
    "flash_attn_func": 3,
    "flash_attn_varlen_qkvpacked_func": 3,
    "flash_attn_varlen_kvpacked_func": 6,
    "flash_attn_varlen_func": 7,
}

Tell = Callable[[float], None]


def _report(tell: Tell, rate: Any) -> None:
    if rate and not torch.compiler.is_compiling():
        tell(float(rate))


def _dropout(tell: Tell, original: Callable[..., Any], input: torch.Tensor, p: float, train: bool) -> Any:
    _report(tell, train and p)
    return original(input, p, False)


def _attention(tell: Tell, place: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) > place:
        _report(tell, args[place])
        args = (*args[:place], 0.0, *args[place + 1 :])
    elif "dropout_p" in kwargs:
        _report(tell, kwargs["dropout_p"])
        kwargs["dropout_p"] = 0.0
    return original(*args, **kwargs)


def _recurrent(tell: Tell, original: Callable[..., Any], *args: Any) -> Any:
    """The rate comes before the flag for training. A packed sequence puts its batch sizes before both."""
    place = 5 if isinstance(args[3], bool) else 6
    _report(tell, args[place + 1] and args[place])
    return original(*args[:place], 0.0, *args[place + 1 :])


def _in_flash_attention(tell: Tell) -> None:
    module = "flash_attn.flash_attn_interface"
    for name, place in _FLASH_ATTENTION.items():
        if hasattr(importlib.import_module(module), name):
            around(module, name, functools.partial(_attention, tell, place))


def turn_off(tell: Tell) -> None:
    """`tell` hears the rate of each call that would have dropped anything."""
    for module in ("torch", "torch._VF"):
        around_each(_DROPOUTS, functools.partial(_dropout, tell), module)
        around_each(_RECURRENT, functools.partial(_recurrent, tell), module)
    around_each(["scaled_dot_product_attention"], functools.partial(_attention, tell, 4), "torch.nn.functional")
    when_imported("flash_attn.flash_attn_interface", functools.partial(_in_flash_attention, tell))
