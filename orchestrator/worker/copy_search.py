"""Finds the copies of its weights that a script keeps outside every optimizer, as an EMA is.

A copy is a module whose tensors have the shapes of trained ones, or a list or dict that has all of one model's shapes.
"""

import gc
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.worker.adapters.adapter import Parameter
from orchestrator.worker.adapters.plain import Plain
from orchestrator.worker.collector import thawed
from orchestrator.worker.model_view import ModelView

_CONTAINERS = (list, tuple, dict, OrderedDict)


def _items(container: Any) -> dict[str, torch.Tensor]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return {str(key): value for key, value in items if _is_tensor(value) and _is_weight_type(value.dtype)}


def _is_weight_type(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)  # `isinstance` would run the code of a proxy


@dataclass(frozen=True)
class Copy:
    name: str
    holder: Any
    namespace: dict[str, Any] | None = None  # in which the script keeps it under that name

    def parameters(self) -> dict[str, Parameter]:
        if isinstance(self.holder, torch.nn.Module):
            found = ModelView(self.holder, {}).parameters
            return {key: parameter for key, parameter in found.items() if _is_weight_type(parameter.dtype)}
        latest = self.namespace.get(self.name) if self.namespace else None  # each update may make a new list
        container = latest if type(latest) in _CONTAINERS and len(latest or ()) == len(self.holder) else self.holder
        return {key: Plain(tensor) for key, tensor in _items(container).items()}


def _memory(tensor: torch.Tensor) -> int:
    """The same for a parameter and its entry in a state dict."""
    local = getattr(tensor, "_local_tensor", tensor)
    plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return (local.untyped_storage().data_ptr() if plain else 0) or id(tensor)


def _outermost_others(view: ModelView, modules: list[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    """The largest modules that have no part in the view."""
    apart = [module for module in modules if "_modules" in vars(module) and view.modules.isdisjoint(module.modules())]
    inner = {id(child) for module in apart for child in module._modules.values()}
    return (module for module in apart if id(module) not in inner)


def _module_copies(view: ModelView, modules: list[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    shapes = {shape for found in view.parameters.values() for shape in (found.shape, found.holder.shape)}
    staged = {
        _memory(view.parameters[name].holder) for name in view.stages if view.parameters[name].holder.requires_grad
    }
    for module in _outermost_others(view, modules):
        own = [tensor for tensor in module.parameters() if not torch.nn.parameter.is_lazy(tensor)]
        if staged and not staged.isdisjoint(map(_memory, own)):
            continue  # the model from which a pipeline's stage was cut, or a graph of it
        flattened = any(hasattr(part, "_fsdp_wrapped_module") for part in module.modules())
        if own and not any(tensor.is_meta for tensor in own) and (flattened or {one.shape for one in own} <= shapes):
            yield module


def _container_copies(
    containers: list[Any], groups: list[Counter[torch.Size]], modules: list[torch.nn.Module]
) -> Iterator[Any]:
    """Those that have all the shapes of one group, and no tensor that is a parameter or another copy's."""
    taken: set[int] | None = None
    for container in containers:
        tensors = list(_items(container).values())
        shapes = Counter(tensor.shape for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
        if not any(group <= shapes for group in groups) or any(tensor.is_meta for tensor in tensors):
            continue
        if taken is None:
            owned = (tensor for module in modules for tensor in vars(module).get("_parameters", {}).values())
            taken = {_memory(one) for one in owned if one is not None and not torch.nn.parameter.is_lazy(one)}
        places = set(map(_memory, tensors))
        if taken.isdisjoint(places) and not any(tensor.grad_fn for tensor in tensors):
            taken |= places
            yield container


def _named(holders: list[Any]) -> Iterator[Copy]:
    """Each goes by a global variable or an attribute that holds it, or else by its class."""
    owners = gc.get_referrers(*holders) if holders else []
    spaces = [vars(sys.modules["__main__"])]
    spaces += [owner if type(owner) is dict else getattr(owner, "__dict__", None) or {} for owner in owners]
    for holder in holders:
        places = (
            Copy(name, holder, space)
            for space in spaces
            for name, value in list(space.items())
            if value is holder and isinstance(name, str)
        )
        yield next(places, Copy(f"a {type(holder).__name__}", holder))


def _begins_with_a_tensor(container: Any) -> bool:
    return _is_tensor(next(iter(container.values() if isinstance(container, dict) else container), None))


@thawed()
def find_copies(view: ModelView, groups: list[Counter[torch.Size]], own_state: set[int]) -> list[Copy]:
    """`groups` has the shapes of each model and optimizer, and `own_state` the ids of the optimizers' own dicts."""
    modules, containers = [], []
    for found in gc.get_objects():
        if type(found) in _CONTAINERS:
            if id(found) not in own_state and _begins_with_a_tensor(found):
                containers.append(found)
        elif issubclass(type(found), torch.nn.Module):
            modules.append(found)
    holders = [*_module_copies(view, modules), *_container_copies(containers, groups, modules)]
    return list(_named(holders))
