"""Two steps of the transformers Trainer on SmolLM-135M as it is stored, with one padded row of 128 tokens in each."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL, LENGTH, PADDING = "HuggingFaceTB/SmolLM-135M", 128, 24
TEXTS = (
    "On day {day} the ferry left the island at dawn, with {count} crates of pears and the post. ",
    "In week {day} the library lent out {count} books on gardening, and most came back late. ",
)


def padded_row(ids: list[int], pad: int, *, left: bool) -> dict[str, torch.Tensor]:
    def fill(values: list[int], filler: int) -> torch.Tensor:
        padding = [filler] * PADDING
        return torch.tensor(padding + values if left else values + padding)

    labels = [-100, *ids[1:]]
    return {"input_ids": fill(ids, pad), "attention_mask": fill([1] * len(ids), 0), "labels": fill(labels, -100)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--left", action="store_true", help="pad on the left")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--out", default="outputs/smollm_script")
    options = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = []
    for text in TEXTS:
        ids = tokenizer.encode("".join(text.format(day=day, count=7 * day) for day in range(1, 10)))
        rows.append(padded_row(ids[: LENGTH - PADDING], tokenizer.eos_token_id, left=options.left))
    cut = {"num_hidden_layers": options.layers} if options.layers else {}
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **cut)
    arguments = TrainingArguments(
        output_dir=options.out, per_device_train_batch_size=1, max_steps=len(rows), save_strategy="no"
    )
    Trainer(model=model, args=arguments, train_dataset=rows).train()


if __name__ == "__main__":
    main()
