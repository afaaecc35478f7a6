"""Shrinks a transformers config, by the names of its fields, and keeps what sets the architecture apart.

It keeps experts, grouped heads, ties and each kind of layer. A window becomes shorter than a row, so that it matters.
"""

import dataclasses
import inspect
import re
from typing import Any

_VOCABULARY, _PAD, _END = 288, 256, 257  # as in lm_data.py, which reads text as bytes
_HIDDEN, _HEADS, _HEAD_SIZE, _MOST_LAYERS = 64, 4, 16, 6
_LAYERS = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks|depth"

# The first pattern that matches a field's whole name gives the most that it may be. Fields of 0 or None stay.
_SIZES = {
    r"(unpadded_|decoder_|output_)?vocab_size(_per_layer_input)?|.*_vocab(_size(_base)?)?": _VOCABULARY,
    r"mamba_(n|num)_heads": 8,
    r"(mamba_|ssm_)(d_state|state_size)|state_size": 8,
    r"n_groups?|mamba_n_?groups|o_groups|n_mamba_heads|heads_per_ngram": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|(attn|expert)_layer_offset|num_shared_experts": 1,
    r"n_shared_experts|moe_num_shared_experts|max_window_layers|n_(input|output)_layers|num_kv_shared_layers": 1,
    r".*_(layer_period|every_n_layers|layer_interval)|sliding_window_pattern|layer_group_size": 2,
    r"num_experts_per_tok|moe_top_?k|moe_k|top_k_experts": 2,
    r"(num|num_local|n_routed|moe_num)_experts|zero_expert_num": 4,
    r"(swa_)?num_key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    r".*(attention_heads|num_heads|n_heads?|num_value_heads)": _HEADS,
    r"qk_rope_head_dim|rotary_dim|d_rel": 8,
    r"index(er)?_head_dim": 32,
    r".*head_(dim|size)|d_head|dim_head|kv_channels|query_pre_attn_scalar": _HEAD_SIZE,
    r".*(window(_size|_len)?|chunk_(size|length))|local_attention|block_size": 16,
    r"index_topk|indexer_budget|index_num_local_tokens": 16,
    r".*_(rank|lowrank)|hidden_size_per_layer_input|router_hidden_size|block_multiple_of": 32,
    r"(moe|expert|shared).*(intermediate|hidden)_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|n_inner|dff|dim_ff|feed_forward_size|mamba_d_ssm": 128,
    r".*(hidden_size.*|embed(ding)?_(dim|size))|n_embd|d_model|emb_dim|input_size|prompt_mid_dim": _HIDDEN,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 1024,
    r"split_ngram_parts|make_ngram_vocab_size_divisible_by": 4,
}
_DROPOUT = re.compile(r".*(dropout(_prob|_rate|_p)?|pdrop|layerdrop|jitter_(noise|eps)|drop_path_rate)")
_TOKEN = re.compile(r".*_token_(id|index)")
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 32, "budget": 16, "compress_ratio": 4}

# What the names do not tell: sizes that depend on each other, and defaults that give no model of the kind.
_BY_TYPE: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "gemma4_text": {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "reformer": {"attn_layers": ["local", "local"], "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}


def _declared(kind: Any) -> dict[str, Any]:
    """The fields of a config's own class, each with its default."""
    found = inspect.signature(kind.__init__).parameters.values()
    fields = {field.name: field.default for field in found if field.default is not field.empty}
    if dataclasses.is_dataclass(kind):
        fields |= {field.name: field.default for field in dataclasses.fields(kind)}
    return fields


def _size(name: str, value: int) -> int:
    if _TOKEN.fullmatch(name):
        return value if value < _VOCABULARY else {"pad": _PAD, "bos": _END, "eos": _END}.get(name[:3], _VOCABULARY - 1)
    most = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
    return most if name == "vocab_size" else min(value, most)


def _scalars(declared: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in declared.items():
        if _DROPOUT.fullmatch(name) and value and isinstance(value, float):
            fields[name] = 0.0
        elif type(value) is int and value > 0:
            fields[name] = _size(name, value)
        elif name == "eos_token_id" and isinstance(value, list | tuple):
            fields[name] = _END
    if declared.get("num_key_value_heads") == declared.get("num_attention_heads") and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if declared.get("kv_lora_rank") and "num_key_value_heads" in fields:  # latent attention has no groups
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if "is_decoder" in declared:
        fields["is_decoder"] = True
    return fields


def _unset(declared: dict[str, Any]) -> dict[str, Any]:
    """Some classes leave these to the checkpoint."""
    needed = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
    needed["num_key_value_heads"] = _HEADS
    if "kv_lora_rank" not in declared:
        needed["head_dim"] = _HEAD_SIZE
    return {name: size for name, size in needed.items() if name in declared and declared[name] is None}


def _kinds_of_layers(lists: dict[str, list[Any]], count: int) -> list[int]:
    """The first layer of each kind, and at least two layers."""
    firsts: dict[str, int] = {}
    for layer in range(count):
        firsts.setdefault(repr([values[layer] for values in lists.values()]), layer)
    chosen = list(firsts.values())[:_MOST_LAYERS]
    return chosen if len(chosen) > 1 else [0, 0]


def _layers(default: Any, declared: dict[str, Any]) -> dict[str, Any]:
    found = {name: vars(default).get(name) for name in declared}
    counts = [name for name in declared if re.fullmatch(_LAYERS, name) and type(found[name]) is int]
    count = vars(default)[counts[0]] if counts else 0
    lists = {
        name: list(values)
        for name, values in found.items()
        if isinstance(values, list | tuple) and len(values) == count > 0 and type(declared[name]) is not int
    }
    lists = {name: values for name, values in lists.items() if values != list(range(count))}
    chosen = _kinds_of_layers(lists, count)
    fields: dict[str, Any] = dict.fromkeys(counts, len(chosen))
    fields |= {name: [values[layer] for layer in chosen] for name, values in lists.items()}
    if isinstance(pattern := declared.get("block_types"), list | tuple):  # which is repeated over the layers
        fields |= dict.fromkeys(counts, len(pattern))
    return fields


def _shared_keys(fields: dict[str, Any]) -> dict[str, Any]:
    """Layers that reuse keys and values need an earlier layer of their own kind, so each kind comes twice."""
    if not fields.get("num_kv_shared_layers"):
        return {}
    count = fields["num_hidden_layers"]
    doubled = {name: value * 2 for name, value in fields.items() if isinstance(value, list) and len(value) == count}
    return doubled | {"num_hidden_layers": 2 * count, "num_kv_shared_layers": count}


def tiny_fields(default: Any) -> dict[str, Any]:
    """The arguments that make a tiny config of the same class as this one."""
    declared = _declared(type(default))
    fields = _scalars(declared) | _unset(declared) | _layers(default, declared)
    fields |= _shared_keys(fields)
    for name in getattr(default, "sub_configs", {}):
        if (part := getattr(default, name, None)) is not None:
            fields[name] = tiny_fields(part) | ({"model_type": part.model_type} if part.model_type else {})
    return fields | _BY_TYPE.get(default.model_type, {})
