"""A small T5 that learns to reverse its input, on the transformers Trainer."""

import argparse

import torch
from transformers import T5Config, T5ForConditionalGeneration, Trainer, TrainingArguments, set_seed

VOCABULARY, LENGTH, ROWS = 64, 8, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8, help="rows for each rank")
    parser.add_argument("--out", default="outputs/t5_trainer")
    options = parser.parse_args()

    set_seed(0)
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = T5Config.from_dict(sizes | {"dropout_rate": 0.0, "decoder_start_token_id": 0})
    rows = [{"input_ids": ids, "labels": ids.flip(0)} for ids in torch.randint(2, VOCABULARY, (ROWS, LENGTH))]
    arguments = TrainingArguments(
        output_dir=options.out,
        per_device_train_batch_size=options.batch,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
    )
    Trainer(model=T5ForConditionalGeneration(config), args=arguments, train_dataset=rows).train()


if __name__ == "__main__":
    main()
