"""Answers each `model_type` on its input with a line of JSON: a tiny config that was seen to train, or why not."""

import contextlib
import copy
import json
import sys
from typing import Any

import torch
from tiny_config import tiny_fields
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

_MOST_PARAMETERS = 20_000_000


def _default(model_type: str) -> Any:
    """The config that the causal model takes. Of a model that also sees or hears, that may be the text's alone."""
    config = AutoConfig.for_model(model_type)
    wanted = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].config_class
    text = getattr(config, "text_config", None)
    return text if type(text) is wanted and wanted in MODEL_FOR_CAUSAL_LM_MAPPING else config


def _build(model_type: str, fields: dict[str, Any], attention: str) -> Any:
    config = AutoConfig.for_model(model_type, **copy.deepcopy(fields) | {"use_cache": False})
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def _trained(model_type: str, fields: dict[str, Any], attention: str) -> Any:
    with torch.device("meta"):
        count = _build(model_type, fields, attention).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    tokens = torch.randint(256, (2, 32))
    model = _build(model_type, fields, attention).train()
    loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    if not loss.isfinite():
        raise ValueError(f"its loss is {float(loss)}")
    return model


def describe(model_type: str) -> dict[str, Any]:
    try:
        default = _default(model_type)
        fields = json.loads(json.dumps(tiny_fields(default)))
        attention = "sdpa" if MODEL_FOR_CAUSAL_LM_MAPPING[type(default)]._supports_sdpa else "eager"
        model = _trained(default.model_type, fields, attention)
    except Exception as error:  # a model's own code may raise anything
        return {"problem": f"{type(error).__name__}: {' '.join(str(error).split()):.200}"}
    return {
        "config": {"model_type": default.model_type} | fields,
        "attention": attention,
        "supports_cp": getattr(model, "supports_context_parallel", True),
        "supports_checkpointing": model.supports_gradient_checkpointing,
    }


def main() -> None:
    torch.set_num_threads(1)
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            answer = describe(line.strip())
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
