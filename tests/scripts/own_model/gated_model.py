"""A model that transformers does not know. With `mixes_rows`, a row's output depends on the rest of its batch."""

import torch
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput

from .gated_config import GatedConfig


class GatedBlock(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.project = torch.nn.Linear(config.hidden_size, 2 * config.hidden_size)
        self.mixes_rows = config.mixes_rows

    def forward(self, hidden):
        if self.mixes_rows:
            hidden = hidden - hidden.mean(0)
        return hidden + torch.nn.functional.glu(self.project(hidden))


class GatedForCausalLM(PreTrainedModel):
    config_class = GatedConfig
    _no_split_modules = ("GatedBlock",)

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = torch.nn.Sequential(*(GatedBlock(config) for _ in range(config.num_hidden_layers)))
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, labels, **kwargs):
        logits = self.lm_head(self.blocks(self.embed_tokens(input_ids)))
        return CausalLMOutput(loss=ForCausalLMLoss(logits, labels, self.config.vocab_size, **kwargs), logits=logits)
