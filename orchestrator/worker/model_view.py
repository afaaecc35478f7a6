"""A model's modules and parameters, under names that do not depend on wrappers or layout."""

from collections.abc import Iterable

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

_WRAPPER_FIELDS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class ModelView:
    """Made just before the first forward pass, while FSDP2's parameters are the shards that the optimizer holds."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.root = root
        self.module_names: dict[torch.nn.Module, str] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self.aliases: dict[str, str] = {}  # the other names of tied parameters
        self._names: dict[int, str] = {}
        self._visit(root, ())

    def _visit(self, module: torch.nn.Module, path: tuple[str, ...]) -> None:
        children = {name: child for name, child in module._modules.items() if child is not None}
        fields = {"module"} if isinstance(module, DistributedDataParallel | DataParallel) else _WRAPPER_FIELDS
        if not fields & children.keys():
            self.module_names.setdefault(module, ".".join(path))
        for field, parameter in module._parameters.items():
            if parameter is not None:
                self._add(".".join((*path, field)), parameter)
        for field, child in children.items():
            self._visit(child, path if field in fields else (*path, field))

    def _add(self, name: str, parameter: torch.Tensor) -> None:
        first = self._names.setdefault(id(parameter), name)
        if first == name:
            self.parameters[name] = parameter
        else:
            self.aliases[name] = first

    def names_of(self, parameters: Iterable[torch.Tensor]) -> list[str]:
        return [self._names[id(parameter)] for parameter in parameters if id(parameter) in self._names]
