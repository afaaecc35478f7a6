"""A small language model on the transformers Trainer, whole or with LoRA."""

import argparse
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

VOCABULARY, LENGTH = 128, 32


def counting_rows(count: int) -> list[dict[str, torch.Tensor]]:
    """Each row counts on from a random start. Its prompt, of a random length, is not learned."""
    rows = []
    for _ in range(count):
        start, stride, prompt = torch.randint(1, LENGTH // 2, (3,)).tolist()
        ids = (start + stride * torch.arange(LENGTH)) % VOCABULARY
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(LENGTH) < prompt, -100)})
    return rows


def build_model(lora: bool) -> Any:
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config)
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8, help="rows for each rank")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--out", default="outputs/trainer_script")
    options = parser.parse_args()

    set_seed(0)
    arguments = TrainingArguments(
        output_dir=options.out,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=options.accumulate,
        num_train_epochs=1,
        learning_rate=1e-3,
        average_tokens_across_devices=True,  # transformers 4.48 leaves it off, and then weighs ranks alike
        save_strategy="no",
    )
    Trainer(model=build_model(options.lora), args=arguments, train_dataset=counting_rows(48)).train()


if __name__ == "__main__":
    main()
