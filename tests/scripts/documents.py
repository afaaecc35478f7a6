"""Trains a small transformer on documents of several lengths, padded to each micro-batch's longest or packed."""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

form, parts = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, use_cache=False, **sizes))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    documents = [torch.randint(2, 32, (length,)) for length in (3, 5, 8, 6)]
    targets = sum(len(document) - 1 for document in documents)
    for start in range(0, 4, 4 // parts):
        own = documents[start : start + 4 // parts]
        if form == "packed":
            labels = torch.cat([torch.cat([torch.tensor([-100]), document[1:]]) for document in own])
            batch = {"input_ids": torch.cat(own)[None], "labels": labels[None]}
        else:
            batch = {"input_ids": pad_sequence(own, True, 0), "labels": pad_sequence(own, True, -100)}
        model(**batch, num_items_in_batch=None if form == "miscounted" else targets).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
