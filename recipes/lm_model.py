"""A causal language model that starts from the same weights whatever the layout."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.initialization import no_init_weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _config(settings: dict[str, Any]) -> Any:
    fields = dict(settings["model"]["config"])
    return AutoConfig.for_model(fields.pop("model_type"), **fields | {"use_cache": False})


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings["side"]["model"]
    return {"dtype": DTYPES[model["dtype"]], "attn_implementation": model["attention"]}


def load_model(settings: dict[str, Any], distributed: DistributedConfig | None = None) -> Any:
    """With `distributed`, each rank reads only its own share of a checkpoint."""
    config, folder, weights = _config(settings), settings["model"]["folder"], None
    if folder is None:
        torch.manual_seed(settings["side"]["train"]["seed"])
        model = AutoModelForCausalLM.from_config(config, **_options(settings))
        if distributed is None:
            return model
        weights = model.state_dict()
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        folder,
        config=config,
        state_dict=weights,
        distributed_config=distributed,
        output_loading_info=True,
        **_options(settings),
    )
    if report["missing_keys"]:
        raise ValueError(f"The checkpoint has no weights for {min(report['missing_keys'])}. Check model.overrides.")
    return model.train()


def empty_model(settings: dict[str, Any]) -> Any:
    """A model whose weights were never written, and so take no memory. Shard it, then call `fill_shards`."""
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(_config(settings), **_options(settings))
    model.tie_weights()
    return model


@torch.no_grad()
def fill_shards(model: Any, settings: dict[str, Any], *, replicas: int, shards: int) -> None:
    source = load_model(settings, DistributedConfig(dp_replicate_size=replicas, fsdp_size=shards)).state_dict()
    for name, tensor in model.state_dict().items():
        _local(tensor).copy_(_local(source[name]))


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
