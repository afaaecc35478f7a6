"""Sees the types of the matrix products in each graph that is compiled, whose modules no hook can reach."""

from collections.abc import Callable
from typing import Any

import torch

from orchestrator.worker.patches import around
from orchestrator.worker.patches.imports import when_imported

_MODULE = "torch._dynamo.output_graph"
_PRODUCTS = ("linear", "addmm", "conv1d", "conv2d", "conv3d")


def watch(on_product: Callable[[torch.dtype], None]) -> None:
    def compile_graph(original: Callable[..., Any], output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        for module in graph.modules():  # a checkpointed part is a graph of its own
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                result = node.meta.get("example_value")
                if getattr(node.target, "__name__", None) in _PRODUCTS and isinstance(result, torch.Tensor):
                    on_product(result.dtype)
        return original(output, graph, *args, **kwargs)

    when_imported(_MODULE, lambda: around(_MODULE, "OutputGraph.call_user_compiler", compile_graph))
