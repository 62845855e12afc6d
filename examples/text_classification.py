"""Fine-tune a text classifier with a mixed-radix head, on a Hub data set or on local files.

    python examples/text_classification.py --dataset mteb/banking77 --label-column label_text --output-dir out
    python examples/text_classification.py --train-file train.jsonl --test-file test.jsonl --output-dir out

Any other flag of MixedRadixTrainingArguments may follow, such as --num_train_epochs 2.
"""

import argparse
import json
from pathlib import Path

from datasets import ClassLabel, Dataset, DatasetDict, Features, Value, load_dataset
from transformers import AutoTokenizer, HfArgumentParser, PreTrainedTokenizerBase, set_seed

from hf_mixradix import MixedRadixForSequenceClassification, MixedRadixTrainer, MixedRadixTrainingArguments

FORMATS = {".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}
SPLITS = ("train", "validation", "test")
MAX_TOKENS = 128


def parse_arguments() -> tuple[MixedRadixTrainingArguments, argparse.Namespace]:
    parser = HfArgumentParser(MixedRadixTrainingArguments, description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--dataset", help="a data set on the Hub")
    for split in SPLITS:
        parser.add_argument(f"--{split}-file", type=Path, help="CSV, JSON Lines or Parquet")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--freeze-backbone", action="store_true")
    parser.set_defaults(
        learning_rate=1e-4,
        per_device_train_batch_size=64,
        per_device_eval_batch_size=128,
        num_train_epochs=2,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
    )
    args, options = parser.parse_args_into_dataclasses()
    if bool(options.dataset) == bool(options.train_file):
        parser.error("give either --dataset or --train-file")
    return args, options


def load_file(path: Path, columns: list[str]) -> Dataset:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in FORMATS:
        raise SystemExit(f"{path} must end in one of {', '.join(FORMATS)}")
    if suffix != ".csv":
        return load_dataset(FORMATS[suffix], data_files=str(path), split="train")
    # Left to guess the types, a CSV reader would take 007 and 7 for one label, and NA for a missing one.
    features = Features({column: Value("string") for column in columns})
    return load_dataset("csv", data_files=str(path), split="train", features=features, usecols=columns, na_filter=False)


def load_splits(options: argparse.Namespace) -> DatasetDict:
    if options.dataset:
        return load_dataset(options.dataset)
    splits = DatasetDict()
    for split in SPLITS:
        path = getattr(options, f"{split}_file")
        if path is not None:
            splits[split] = load_file(path, [options.text_column, options.label_column])
    return splits


def prepare(options: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> tuple[DatasetDict, list[str]]:
    """Return tokenized splits whose labels are names, and all the names."""
    splits = load_splits(options)
    label_type = splits["train"].features[options.label_column]

    def encode(batch: dict[str, list]) -> dict[str, list]:
        labels = batch[options.label_column]
        if None in labels or "" in labels:
            raise SystemExit(f"an example has nothing in the column {options.label_column!r}")
        if isinstance(label_type, ClassLabel):
            labels = label_type.int2str(labels)
        tokens = tokenizer(batch[options.text_column], truncation=True, max_length=MAX_TOKENS)
        return {**tokens, "labels": [str(label) for label in labels]}

    encoded = DatasetDict()
    label_names = set()
    for split, dataset in splits.items():
        encoded[split] = dataset.map(encode, batched=True, remove_columns=dataset.column_names)
        label_names.update(encoded[split].unique("labels"))
    return encoded, sorted(label_names)


def main() -> None:
    args, options = parse_arguments()
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.pad_token is None:  # As for most decoders.
        tokenizer.pad_token = tokenizer.eos_token
    splits, label_names = prepare(options, tokenizer)

    model = MixedRadixForSequenceClassification.from_pretrained(options.model, label_names=label_names)
    if options.freeze_backbone:
        model.backbone.requires_grad_(False)
    trainer = MixedRadixTrainer(
        model,
        args,
        train_dataset=splits["train"],
        eval_dataset=splits.get("validation"),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    results = {split: trainer.evaluate(splits[split]) for split in ("validation", "test") if split in splits}
    trainer.save_model()
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
