"""The kinds of value that config keys take, as people really write them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _text(value: Any) -> Any:
    """YAML reads `1` and `true` as a number and a flag; an argument or a variable is text all the same."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _short_name(value: Any) -> Any:
    """torch's and accelerate's own names for FSDP's options are understood too."""
    if not isinstance(value, str):
        return value
    name = value.lower().replace("-", "_").removesuffix("_state_dict")
    return _TORCH_NAMES.get(name, name)


_TORCH_NAMES = {
    "full_shard": "full",
    "shard_grad_op": "gradient_only",
    "no_shard": "none",
    "hybrid_shard": "hybrid",
    "transformer_based_wrap": "class",
    "size_based_wrap": "size",
    "no_wrap": "none",
}
AnyCase = BeforeValidator(_lower)
TorchName = BeforeValidator(_short_name)
Precision = Annotated[Literal["fp32", "bf16", "fp16"], AnyCase]
Text = Annotated[str, BeforeValidator(_text)]
Size = Annotated[int, BeforeValidator(_not_bool), Field(ge=1, lt=2**31)]
Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=0, lt=2**31)]
Positive = Annotated[float, BeforeValidator(_not_bool), Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, BeforeValidator(_not_bool), Field(ge=0, allow_inf_nan=False)]


class Section:
    __pydantic_config__ = ConfigDict(extra="forbid")
