"""A model's modules and parameters, under names that do not depend on wrappers or layout."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from orchestrator.worker.patches.flat_parameters import FlatPiece, flat_pieces

_WRAPPER_FIELDS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPES.get(dtype, str(dtype).removeprefix("torch."))


def _wrapper_fields(module: torch.nn.Module) -> set[str]:
    fields = {"module"} if isinstance(module, DistributedDataParallel | DataParallel) else _WRAPPER_FIELDS
    return fields & module._modules.keys()


def class_name(module: torch.nn.Module) -> str:
    """The class that the model's author wrote, inside any wrapper or FSDP2 subclass."""
    for field in _wrapper_fields(module):
        return class_name(getattr(module, field))
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed")).__name__


@dataclass(frozen=True, eq=False)
class Plain:
    """A parameter that is a tensor of its own. `FlatPiece` is the other kind."""

    holder: torch.Tensor

    @property
    def shape(self) -> torch.Size:
        return self.holder.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.holder.dtype

    def weight(self) -> torch.Tensor:
        return self.holder

    def gradient(self) -> torch.Tensor | None:
        return self.holder.grad

    def state(self, value: torch.Tensor) -> torch.Tensor:
        return value


class ModelView:
    """Made just before the first forward pass, while FSDP's parameters are the shards that the optimizer holds."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.root = root
        self.module_names: dict[torch.nn.Module, str] = {}
        self.parameters: dict[str, Plain | FlatPiece] = {}
        self.aliases: dict[str, str] = {}  # the other names of tied parameters
        self._flat = flat_pieces(root)
        self._first_names: dict[int, str] = {}
        self._visit(root, ())
        self._held: dict[int, list[str]] = {}
        for name, parameter in self.parameters.items():
            self._held.setdefault(id(parameter.holder), []).append(name)

    def _visit(self, module: torch.nn.Module, path: tuple[str, ...]) -> None:
        wrapped = _wrapper_fields(module)
        if not wrapped:
            self.module_names.setdefault(module, ".".join(path))
        own = {
            field: found for field, found in module._parameters.items() if found is not None and field != "_flat_param"
        }
        for field, found in (own | self._flat.get(module, {})).items():
            self._add(".".join((*path, field)), found)
        for field, child in module._modules.items():
            if child is not None:
                self._visit(child, path if field in wrapped else (*path, field))

    def _add(self, name: str, found: torch.Tensor | FlatPiece) -> None:
        first = self._first_names.setdefault(id(found), name)
        if first == name:
            self.parameters[name] = found if isinstance(found, FlatPiece) else Plain(found)
        else:
            self.aliases[name] = first

    def names_of(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        """The parameters that these tensors, as an optimizer holds them, stand for."""
        return [name for tensor in tensors for name in self._held.get(id(tensor), ())]
