"""A model's modules and parameters, under names that do not depend on wrappers or layout."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from orchestrator.worker.adapters.fsdp1 import FlatPiece, flat_pieces

_WRAPPER_FIELDS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPES.get(dtype, str(dtype).removeprefix("torch."))


def _wrapper_fields(module: torch.nn.Module) -> set[str]:
    fields = {"module"} if isinstance(module, DistributedDataParallel | DataParallel) else _WRAPPER_FIELDS
    return fields.intersection(module._modules.keys())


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
    """Made just before the first forward pass, while FSDP's parameters are the shards that the optimizer holds.

    Further models go under the names of their classes, and tensors of no model under `optimizer`.
    """

    def __init__(self, root: torch.nn.Module, rename: dict[str, str]) -> None:
        self.root, self._rename = root, rename
        self.module_names: dict[torch.nn.Module, str] = {}
        self.modules: set[torch.nn.Module] = set()  # with the wrappers
        self.parameters: dict[str, Plain | FlatPiece] = {}
        self.aliases: dict[str, str] = {}  # the other names of tied parameters
        self.others: Counter[str] = Counter()  # further models, by class
        self._first_names: dict[int, str] = {}
        self._held: dict[int, list[str]] = {}
        self._loose = 0
        self._form = self._form_now()
        self._visit(root, (), flat_pieces(root))

    def _form_now(self) -> tuple[type, bool]:
        return type(self.root), any(map(is_lazy, self.root.parameters()))

    def outdated_by(self, called: torch.nn.Module) -> bool:
        """Whether the model has been wrapped, sharded or given its shapes since."""
        return self._form != self._form_now() or (called not in self.modules and self.root in called.modules())

    def add_model(self, root: torch.nn.Module) -> None:
        kind = class_name(root)
        self.others[kind] += 1
        self._visit(root, (f"{kind}{self.others[kind] if self.others[kind] > 1 else ''}",), flat_pieces(root))

    def add_loose(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._held:
                self._loose += 1
                self._add(self._name(("optimizer", str(self._loose))), tensor)

    def name_of(self, module: Any) -> str:
        """That of what it wraps, for a wrapper."""
        for field in _wrapper_fields(module):
            return self.name_of(getattr(module, field))
        return self.module_names.get(module, "")

    def _name(self, path: tuple[str, ...]) -> str:
        name = f".{'.'.join(path)}."
        for old, new in self._rename.items():
            name = name.replace(f".{old}.", f".{new}." if new else ".")
        return name.strip(".")

    def _visit(self, module: torch.nn.Module, path: tuple[str, ...], flat: dict[torch.nn.Module, Any]) -> None:
        wrapped = _wrapper_fields(module)
        self.modules.add(module)
        if not wrapped:
            self.module_names.setdefault(module, self._name(path))
        own = {
            field: found
            for field, found in module._parameters.items()
            if found is not None and field != "_flat_param" and not is_lazy(found)
        }
        for field, found in (own | flat.get(module, {})).items():
            self._add(self._name((*path, field)), found)
        for field, child in module._modules.items():
            if child is not None:
                self._visit(child, path if field in wrapped else (*path, field), flat)

    def _add(self, name: str, found: torch.Tensor | FlatPiece) -> None:
        if name in self.parameters:
            raise ValueError(f"Two tensors of the model would be named {name}. Check recipe.rename.")
        first = self._first_names.setdefault(id(found), name)
        if first == name:
            self.parameters[name] = found if isinstance(found, FlatPiece) else Plain(found)
            self._held.setdefault(id(self.parameters[name].holder), []).append(name)
        else:
            self.aliases[name] = first

    def names_of(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        """The parameters that these tensors, as an optimizer holds them, stand for."""
        return [name for tensor in tensors for name in self._held.get(id(tensor), ())]


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]
