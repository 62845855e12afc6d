"""Recommend each user's next item, with a small Transformer trained from scratch.

    python examples/next_item.py sequences.jsonl --output-dir out

Each line of the file has a user's `items`: whole numbers from 0, oldest first. The last item is the test target, and
the one before it the validation target. Add `--vocabulary digits` for a table of an eighth of the weights.
"""

import argparse
import json

from datasets import load_dataset
from transformers import GPT2Config, HfArgumentParser, set_seed

from hf_mixradix import MixedRadixForCausalLM, MixedRadixTrainer, MixedRadixTrainingArguments

IGNORED = -100
MAX_LENGTH = 50

# Tuned on the validation items of Amazon Beauty.
TRAINING = {
    "num_train_epochs": 4,
    "learning_rate": 3e-3,
    "per_device_train_batch_size": 128,
    "per_device_eval_batch_size": 256,
    "train_sampling_strategy": "group_by_length",
    "eval_top_k": 10,
    "eval_exclude_seen": True,
    "save_strategy": "no",
}
BACKBONE = {"n_inner": 128, "activation_function": "gelu", "embd_pdrop": 0.3, "resid_pdrop": 0.3, "attn_pdrop": 0.0}
RECENCY = 0.8
"""In the loss, each of a user's items weighs this much of the one after it."""


def make_config(num_items: int, **settings: object) -> GPT2Config:
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": MAX_LENGTH}
    return GPT2Config(vocab_size=num_items, bos_token_id=None, eos_token_id=None, **sizes | settings)


def training_example(items: list[int], recency: float = RECENCY) -> dict[str, list]:
    """Every item is a target. Tastes and catalogues drift, so the recent ones count for more."""
    items = items[-MAX_LENGTH:]
    weights = [recency**age for age in reversed(range(len(items)))]
    mean_weight = sum(weights) / len(weights)
    return {"input_ids": items, "labels": items, "sample_weights": [weight / mean_weight for weight in weights]}


def evaluation_example(items: list[int]) -> dict[str, list]:
    """Only the last item is a target."""
    items = items[-MAX_LENGTH:]
    return {"input_ids": items, "labels": [IGNORED] * (len(items) - 1) + items[-1:]}


def make_trainer(
    model: MixedRadixForCausalLM,
    args: MixedRadixTrainingArguments,
    histories: list[list[int]],
    recency: float = RECENCY,
) -> MixedRadixTrainer:
    examples = [training_example(items, recency) for items in histories if len(items) > 1]
    return MixedRadixTrainer(model, args, train_dataset=examples)


def evaluate(trainer: MixedRadixTrainer, sequences: list[list[int]]) -> dict[str, float]:
    metrics = trainer.evaluate([evaluation_example(items) for items in sequences if len(items) > 1])
    top_k = trainer.args.eval_top_k
    return {f"Recall@{top_k}": metrics[f"eval_recall_at_{top_k}"], f"NDCG@{top_k}": metrics[f"eval_ndcg_at_{top_k}"]}


def main() -> None:
    parser = HfArgumentParser(MixedRadixTrainingArguments, description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("file")
    parser.add_argument("--vocabulary", choices=["digits"])
    parser.add_argument("--refit", action="store_true", help="learn the validation items too, and only test")
    parser.set_defaults(**TRAINING)
    args, options = parser.parse_args_into_dataclasses()

    sequences = load_dataset("json", data_files=options.file, split="train")["items"][:]
    num_items = 1 + max(item for items in sequences for item in items)
    set_seed(args.seed)
    model = MixedRadixForCausalLM.from_config(make_config(num_items, **BACKBONE), vocabulary=options.vocabulary)
    held_out = 1 if options.refit else 2
    trainer = make_trainer(model, args, [items[:-held_out] for items in sequences])
    trainer.train()

    results = {}
    if not options.refit:
        results["validation"] = evaluate(trainer, [items[:-1] for items in sequences])
    results["test"] = evaluate(trainer, sequences)
    trainer.save_model()
    print(json.dumps(results, indent=1))

    recommender = MixedRadixForCausalLM.from_pretrained(args.output_dir)
    best = recommender.next_tokens(sequences[:1], k=10, exclude_seen=True)
    print(f"After {sequences[0]}: {best.labels[0].tolist()}")


if __name__ == "__main__":
    main()
