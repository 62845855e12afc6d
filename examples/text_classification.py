"""Fine-tune a text classifier with a mixed-radix head, on a Hub data set or on local files.

    python examples/text_classification.py --dataset mteb/banking77 --label-column label_text --output-dir out
    python examples/text_classification.py --train-file train.jsonl --test-file test.jsonl --output-dir out

Any other flag of MixedRadixTrainingArguments may follow, such as --num_train_epochs 2.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from datasets import ClassLabel, DatasetDict, Features, Value, load_dataset
from transformers import AutoTokenizer, HfArgumentParser, set_seed

from hf_mixradix import MixedRadixForSequenceClassification, MixedRadixTrainer, MixedRadixTrainingArguments

FORMATS = {".csv": "csv", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}


def parse_arguments() -> tuple[MixedRadixTrainingArguments, argparse.Namespace]:
    parser = HfArgumentParser(MixedRadixTrainingArguments, description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--dataset", help="a data set on the Hub")
    for split in ("train", "validation", "test"):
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
    training, options = parser.parse_args_into_dataclasses()
    if bool(options.dataset) == bool(options.train_file):
        parser.error("give either --dataset or --train-file")
    return training, options


def load_splits(options: argparse.Namespace) -> DatasetDict:
    if options.dataset:
        return load_dataset(options.dataset)
    splits = DatasetDict()
    for split in ("train", "validation", "test"):
        if (path := getattr(options, f"{split}_file")) is None:
            continue
        kind = FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
        if kind is None:
            raise SystemExit(f"{path} must end in one of {', '.join(FORMATS)}")
        # Left to guess, a CSV reader would make 007 and 7 one label, and NA none.
        columns = [options.text_column, options.label_column]
        as_text = {
            "features": Features(dict.fromkeys(columns, Value("string"))),
            "usecols": columns,
            "na_filter": False,
        }
        splits[split] = load_dataset(kind, data_files=str(path), split="train", **(as_text if kind == "csv" else {}))
    return splits


def prepare(options: argparse.Namespace, tokenizer: Any) -> tuple[DatasetDict, list[str]]:
    """Return tokenized splits whose labels are names, and all the names."""
    splits = load_splits(options)
    feature = splits["train"].features[options.label_column]

    def encode(rows: dict[str, list[Any]]) -> dict[str, Any]:
        labels = rows[options.label_column]
        if None in labels or "" in labels:
            raise SystemExit(f"a row has nothing in the column {options.label_column!r}")
        names = feature.int2str(labels) if isinstance(feature, ClassLabel) else list(map(str, labels))
        return {**tokenizer(rows[options.text_column], truncation=True, max_length=128), "labels": names}

    splits = DatasetDict(
        {name: part.map(encode, batched=True, remove_columns=part.column_names) for name, part in splits.items()}
    )
    return splits, sorted({name for part in splits.values() for name in part.unique("labels")})


def main() -> None:
    args, options = parse_arguments()
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    splits, names = prepare(options, tokenizer)

    model = MixedRadixForSequenceClassification.from_pretrained(options.model, label_names=names)
    if options.freeze_backbone:
        model.backbone.requires_grad_(False)
    trainer = MixedRadixTrainer(
        model, args, train_dataset=splits["train"], eval_dataset=splits.get("validation"), processing_class=tokenizer
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    results = {split: trainer.evaluate(splits[split]) for split in ("validation", "test") if split in splits}
    trainer.save_model()
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
