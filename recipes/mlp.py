"""The smallest language model that can be sharded: residual MLP blocks of any width, and no attention."""

from typing import Any, ClassVar

import torch
from lm_releases import PreTrainedConfig
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput


class MlpConfig(PreTrainedConfig):
    model_type = "mlp"
    base_model_tp_plan: ClassVar = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}

    vocab_size: int = 288
    width: int = 64
    num_hidden_layers: int = 2
    use_cache: bool = False


class MlpBlock(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = torch.nn.Linear(width, width)
        self.down = torch.nn.Linear(width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(torch.tanh(self.up(hidden)))


class MlpForCausalLM(PreTrainedModel):
    config_class = MlpConfig
    _no_split_modules: ClassVar = ["MlpBlock"]
    _supports_sdpa = True

    def __init__(self, config: MlpConfig) -> None:
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.width)
        self.layers = torch.nn.ModuleList(MlpBlock(config.width) for _ in range(config.num_hidden_layers))
        self.lm_head = torch.nn.Linear(config.width, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.reset_parameters()

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **kwargs: Any) -> CausalLMOutput:
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.lm_head(hidden)
        return CausalLMOutput(loss=ForCausalLMLoss(logits, labels, self.config.vocab_size, **kwargs), logits=logits)


MlpForCausalLM.loss_type = "ForCausalLM"
AutoConfig.register("mlp", MlpConfig)
AutoModelForCausalLM.register(MlpConfig, MlpForCausalLM)
