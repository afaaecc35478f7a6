"""What transformers spells differently from one release to another, from 4.48 on."""

import dataclasses
from typing import Any

import transformers
from packaging.version import Version

_RELEASE = Version(transformers.__version__).release

if _RELEASE >= (5,):
    from transformers import PreTrainedConfig
    from transformers.initialization import no_init_weights
else:
    from transformers import PretrainedConfig as PreTrainedConfig
    from transformers.modeling_utils import no_init_weights

__all__ = [
    "DTYPE_ARGUMENT",
    "PreTrainedConfig",
    "has_distributed_option",
    "log_losses_unrounded",
    "no_init_weights",
    "tied_weights",
]

DTYPE_ARGUMENT = "dtype" if _RELEASE >= (4, 56) else "torch_dtype"


def has_distributed_option(name: str) -> bool:
    """Whether transformers can shard a model as it loads it, with this field of `DistributedConfig`."""
    if _RELEASE < (5,):
        return False
    from transformers.distributed import DistributedConfig

    return name in {field.name for field in dataclasses.fields(DistributedConfig)}


def log_losses_unrounded() -> None:
    """Stops an older Trainer from rounding its logged losses to four places, which is far coarser than fp32."""
    import transformers.trainer

    transformers.trainer.round = lambda number, digits=None: number if digits else round(number)


def tied_weights(model: Any) -> dict[str, str]:
    """The further names of each tied parameter, each with its first name."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter]}
