"""Reads a `config.json` of a covered family into a `Shape`."""

from typing import Any

from orchestrator.errors import UsageError
from orchestrator.memory.shape import Experts, Latent, Shape

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "deepseek_v3")
_OTHER_NAME = {
    "num_local_experts": "num_experts",
    "num_experts": "num_local_experts",
    "n_routed_experts": "num_local_experts",
}


class NotCovered(UsageError):
    """The estimator has no rule for this, and does not guess."""


def check_family(config: dict[str, Any]) -> None:
    if (family := config.get("model_type")) not in FAMILIES:
        raise NotCovered(
            f"model_type {family!r} is not covered by the memory estimate. These are: {', '.join(FAMILIES)}."
        )


class _Fields:
    def __init__(self, config: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._config, self._defaults = config, defaults

    def get(self, name: str) -> Any:
        spelt = name if name in self._config else _OTHER_NAME.get(name)
        return self._config[spelt] if spelt in self._config else self._defaults.get(name)

    def size(self, name: str, *, otherwise: int | None = None, least: int = 1) -> int:
        value = otherwise if self.get(name) is None else self.get(name)
        if type(value) is not int or value < least:
            raise UsageError(f"The model's {name} is {value!r}. It should be a whole number, {least} or more.")
        return value

    def flag(self, name: str) -> bool:
        if not isinstance(self.get(name), bool | None):
            raise UsageError(f"The model's {name} is {self.get(name)!r}. It should be true or false.")
        return bool(self.get(name))


def _experts(family: str, fields: _Fields, layers: int) -> Experts | None:
    size, sparse, shared = fields.size, range(layers), 0
    if family == "mixtral":
        count, width = size("num_local_experts"), size("intermediate_size")
    elif family == "qwen3_moe":
        count, width, every = size("num_experts"), size("moe_intermediate_size"), size("decoder_sparse_step")
        sparse = range(every - 1, layers, every)
    elif family == "deepseek_v3":
        count, width = size("n_routed_experts"), size("moe_intermediate_size")
        sparse, shared = range(size("first_k_dense_replace", least=0), layers), size("n_shared_experts", least=0)
    else:
        return None
    if size("num_experts_per_tok") > count:
        raise UsageError(f"The model's num_experts_per_tok is more than its {count} experts.")
    dense = (fields.get("mlp_only_layers") or ()) if family == "qwen3_moe" else ()
    if not (isinstance(dense, list | tuple) and all(type(layer) is int for layer in dense)):
        raise UsageError(f"The model's mlp_only_layers is {dense!r}. It should be a list of whole numbers.")
    return Experts(count, size("num_experts_per_tok"), width, shared * width, frozenset(sparse).difference(dense))


def read_shape(config: dict[str, Any], defaults: dict[str, Any]) -> Shape:
    """`defaults` are transformers' own for the fields that the config leaves out."""
    check_family(config)
    family, fields = config["model_type"], _Fields(config, defaults)
    size, latent = fields.size, None
    hidden, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    if family == "deepseek_v3":
        query_rank = None if fields.get("q_lora_rank") is None else size("q_lora_rank")
        latent = Latent(query_rank, size("kv_lora_rank"), size("qk_rope_head_dim"))
        key_size, value_size = size("qk_nope_head_dim") + latent.rotary, size("v_head_dim")
    else:
        key_size = value_size = size("head_dim", otherwise=hidden // heads)
    bias = family not in ("mistral", "mixtral", "qwen2") and fields.flag("attention_bias")
    return Shape(
        family=family,
        vocabulary=size("vocab_size"),
        hidden=hidden,
        layers=layers,
        heads=heads,
        key_value_heads=heads if latent else size("num_key_value_heads", otherwise=heads),
        key_size=key_size,
        value_size=value_size,
        mlp_width=size("intermediate_size"),
        tied=fields.flag("tie_word_embeddings"),
        input_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=family == "llama" and fields.flag("mlp_bias"),
        head_norms=family in ("qwen3", "qwen3_moe"),
        latent=latent,
        experts=_experts(family, fields, layers),
    )
