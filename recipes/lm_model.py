"""A causal language model that starts from the same weights whatever the layout."""

import json
from pathlib import Path
from typing import Any

import mlp  # noqa: F401 (registers itself with transformers)
import torch
from lm_own_code import own_class
from lm_releases import DTYPE_ARGUMENT, has_distributed_option, no_init_weights, tied_weights
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class _CutByCopying(torch.Tensor):
    """A shard that is a view would keep the whole tensor alive."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__  # results are plain tensors

    def __getitem__(self, index: Any) -> torch.Tensor:
        return super().__getitem__(index).clone()


def _config(settings: dict[str, Any]) -> Any:
    fields = dict(settings["model"]["config"])
    model_type, fields["use_cache"] = fields.pop("model_type", None), False
    own = own_class(settings, "AutoConfig")
    return own(**fields) if own else AutoConfig.for_model(model_type, **fields)


def _from_config(settings: dict[str, Any]) -> Any:
    own = own_class(settings, "AutoModelForCausalLM")
    build = own._from_config if own else AutoModelForCausalLM.from_config
    return build(_config(settings), **_options(settings))


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings["side"]["model"]
    return {DTYPE_ARGUMENT: DTYPES[model["dtype"]], "attn_implementation": model["attention"]}


def _sharding(settings: dict[str, Any], distributed: Any) -> dict[str, Any]:
    """The arguments that make `from_pretrained` shard the model."""
    if distributed is None:
        return {}
    if distributed.tp_size == 1 or has_distributed_option("dp_replicate_size"):
        return {"distributed_config": distributed}
    # Such a release shards along one axis, and would leave it without the name that tells tp and ep from FSDP.
    axis = "ep" if settings["side"]["parallelism"]["ep"] > 1 else "tp"
    mesh = init_device_mesh(settings["device"], (distributed.tp_size,), mesh_dim_names=(axis,))
    return {"distributed_config": distributed, "device_mesh": mesh}


def load_model(settings: dict[str, Any], distributed: Any = None) -> Any:
    """The model. With a `DistributedConfig`, each rank reads only its own share of a checkpoint."""
    config, folder, weights = _config(settings), settings["model"]["folder"], None
    if folder is None:
        torch.manual_seed(settings["side"]["train"]["seed"])
        model = _from_config(settings)
        if distributed is None:
            return model
        weights = {name: tensor.as_subclass(_CutByCopying) for name, tensor in model.state_dict().items()}
    kind = own_class(settings, "AutoModelForCausalLM") or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, report = kind.from_pretrained(
        folder,
        config=config,
        state_dict=weights,
        output_loading_info=True,
        **_sharding(settings, distributed),
        **_options(settings),
    )
    if report["missing_keys"]:
        raise ValueError(f"The checkpoint has no weights for {min(report['missing_keys'])}. Check model.overrides.")
    return model.train()


def empty_model(settings: dict[str, Any]) -> Any:
    """A model whose weights were never written, and so take no memory. Shard it, then call `fill_shards`."""
    with no_init_weights():
        model = _from_config(settings)
    model.tie_weights()
    return model


def _weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would read. A folder may also hold variants, or older shards."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if index.is_file():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def mapped_weights(settings: dict[str, Any], model: Any) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors, left on disk until a part is read. One that transformers must convert is read whole."""
    files = _weight_files(Path(settings["model"]["folder"]))
    found = {name: tensor for file in files for name, tensor in load_file(file).items()}
    found = {tied: found[source] for tied, source in tied_weights(model).items() if source in found} | found
    fits = all(name in found and found[name].shape == tensor.shape for name, tensor in model.state_dict().items())
    return found if fits else load_model(settings).state_dict()


@torch.no_grad()
def fill_shards(model: Any, source: dict[str, Any]) -> None:
    """From whole tensors, or from ones that are already sharded in the same way."""
    for name, tensor in model.state_dict().items():
        weights = source[name]
        if isinstance(tensor, DTensor) and not isinstance(weights, DTensor):
            weights = distribute_tensor(weights, tensor.device_mesh, tensor.placements, src_data_rank=None)
        local(tensor).copy_(local(weights))


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
