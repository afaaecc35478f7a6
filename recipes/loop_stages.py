"""Cuts a causal language model into the stages of a pipeline.

A stage is the model itself, with a stand-in for each module that another stage holds. It runs the model's own
`forward`, and its tensors keep their names.
"""

import copy
from typing import Any

import torch


class _StageEnded(Exception):
    """Leaves the model's `forward` at the first layer that a later stage holds."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


class _StandIn(torch.nn.Identity):
    """Has the plain attributes of the module that it replaces, since a model may read those."""

    def __init__(self, replaced: torch.nn.Module, stage: "Stage") -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(replaced).items() if not name.startswith("_")})
        self._stage = stage


class _EarlierEmbedding(_StandIn):
    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.zeros_like(self._stage.received)


class _EarlierLayer(_StandIn):
    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._stage.received


class _LaterLayer(_StandIn):
    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise _StageEnded(args[0] if args else kwargs["hidden_states"])


class _LaterModule(_StandIn):
    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise NotImplementedError("recipe=loop cannot cut this model into stages: it has weights between its layers.")


def layers_of_stage(layers: int, stages: int, stage: int) -> range:
    """Where the layers do not divide evenly, the first stages take one more."""
    each, more = divmod(layers, stages)
    start = stage * each + min(stage, more)
    return range(start, start + each + (stage < more))


def _layer_list(model: Any) -> str:
    count = model.config.num_hidden_layers
    lists = ((name, found) for name, found in model.named_modules() if isinstance(found, torch.nn.ModuleList))
    return str(next(name for name, found in lists if len(found) == count))


def _outside(module: torch.nn.Module, layers: torch.nn.Module) -> list[torch.nn.Module]:
    """The largest modules that have weights and hold no layer."""
    found = []
    for child in module.children():
        if layers not in child.modules():
            found += [child] if list(child.parameters()) else []
        elif child is not layers:
            found += _outside(child, layers)
    return found


class Stage:
    """The first stage also has the embeddings, and the last one all else that lies outside the layers."""

    received: torch.Tensor  # from the stage before, during a forward pass

    def __init__(self, whole: Any, index: int, count: int, autocast: torch.autocast) -> None:
        self.index, self.is_first, self.is_last = index, index == 0, index == count - 1
        self._autocast, self._layers = autocast, _layer_list(whole)
        self._own = layers_of_stage(whole.config.num_hidden_layers, count, index)
        self.is_tied = whole.get_input_embeddings().weight is whole.get_output_embeddings().weight
        # Each entry of the memo is taken as it is, so no weight is copied.
        self.model: Any = copy.deepcopy(whole, {id(whole.config): whole.config} | self._modules(whole))
        self.model.forward = self._forward

    def _modules(self, whole: Any) -> dict[int, Any]:
        """What this stage has in place of each of the whole model's parts, by its identity."""
        layers, found = whole.get_submodule(self._layers), {}
        for number, layer in enumerate(layers):
            stand_in = _EarlierLayer if number < self._own.start else _LaterLayer
            found[id(layer)] = layer if number in self._own else stand_in(layer, self)
        for module in _outside(whole, layers):
            if any(isinstance(part, torch.nn.Embedding) for part in module.modules()):
                found[id(module)] = module if self.is_first else _EarlierEmbedding(module, self)
            else:
                found[id(module)] = module if self.is_last else _LaterModule(module, self)
        if self.is_tied and self.is_last:  # so that the weight has the same name on both stages
            found[id(whole.get_input_embeddings())].weight = whole.get_output_embeddings().weight
        return found

    def feed_first_layer(self) -> None:
        """Call once the layers are wrapped. What the stage received goes in, whatever the model made of it."""

        def feed(layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return (self.received, *args[1:]), kwargs
            return args, kwargs | {"hidden_states": self.received}

        if not self.is_first:
            layer = self.model.get_submodule(self._layers)[self._own.start]
            layer.register_forward_pre_hook(feed, prepend=True, with_kwargs=True)

    @property
    def tied_weight(self) -> torch.nn.Parameter | None:
        return self.model.get_input_embeddings().weight if self.is_tied and (self.is_first or self.is_last) else None

    def _forward(self, received: torch.Tensor | None = None, **batch: Any) -> Any:
        """Returns the hidden states for the next stage, or on the last one the logits and the loss."""
        if received is not None:
            self.received = received
        try:
            with self._autocast:
                output = type(self.model).forward(self.model, **batch)
        except _StageEnded as ended:
            return ended.hidden
        finally:
            vars(self).pop("received", None)
        return output.logits.detach(), output.loss
