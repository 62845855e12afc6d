"""The run of examples/text_classification.py, with our head or with a flat one at a given --head_learning_rate.

It takes the example's flags too. The flat head has centred, normalised features and is initialised from class means.
"""

import argparse
import sys
from collections.abc import Mapping

import torch
from datasets import DatasetDict
from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import (
    AutoModel,
    AutoTokenizer,
    DataCollator,
    DataCollatorWithPadding,
    PreTrainedTokenizerBase,
    Trainer,
    set_seed,
)

from examples.text_classification import parse_arguments, prepare
from hf_mixradix import MixedRadixForSequenceClassification, MixedRadixTrainer, MixedRadixTrainingArguments

from .baselines import Flat
from .common import hit_rates, parser, report

ENCODING_BATCH_SIZE = 128


class FlatModel(nn.Module):
    def __init__(self, name: str, num_labels: int) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(name)
        self.head = Flat(self.backbone.config.hidden_size, num_labels)

    def features(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1)
        return (self.backbone(input_ids, attention_mask).last_hidden_state * mask).sum(1) / mask.sum(1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = self.features(input_ids, attention_mask)
        return {"loss": self.head(features, labels).loss, "top": self.head.topk(features, 5).indices}


def take_own_arguments(description: str | None) -> argparse.Namespace:
    """Parse the benchmark's flags, and leave the others in `sys.argv`, where the example's parser reads them."""
    arguments = parser(description)
    arguments.add_argument("--head", choices=["flat", "ours"], default="flat")
    args, sys.argv[1:] = arguments.parse_known_args()
    return args


def train_flat(
    model: nn.Module, args: MixedRadixTrainingArguments, collator: DataCollator | None, splits: Mapping[str, Dataset]
) -> dict[str, float]:
    """Train a model whose flat head has a rate of its own, and return its accuracy."""
    if args.head_learning_rate is None:
        raise SystemExit("give the flat head's rate with --head_learning_rate, and tune it on validation")
    groups = [
        {"params": model.backbone.parameters()},
        {"params": model.head.parameters(), "lr": args.head_learning_rate},
    ]
    optimizer = torch.optim.AdamW(groups, args.learning_rate, weight_decay=args.weight_decay, fused=True)
    trainer = Trainer(model, args, collator, splits["train"], optimizers=(optimizer, None))
    trainer.train()

    def top_1(split: str) -> float:
        output = trainer.predict(splits[split])
        return hit_rates(torch.tensor(output.predictions), torch.tensor(output.label_ids))["top-1"]

    return {"validation top-1": top_1("validation"), "top-1": top_1("test")}


def train_ours(trainer: MixedRadixTrainer, splits: Mapping[str, Dataset]) -> dict[str, float]:
    trainer.train()

    def top_1(split: str) -> float:
        return 100 * trainer.evaluate(splits[split])["eval_accuracy"]

    return {"validation top-1": top_1("validation"), "top-1": top_1("test")}


def fine_tune_flat(
    backbone: str,
    args: MixedRadixTrainingArguments,
    tokenizer: PreTrainedTokenizerBase,
    splits: DatasetDict,
    names: list[str],
) -> dict[str, float]:
    label_ids = {name: index for index, name in enumerate(names)}
    splits = splits.map(lambda example: {"label": label_ids[example["labels"]]}, remove_columns="labels")
    model = FlatModel(backbone, len(names)).to(args.device)
    collator = DataCollatorWithPadding(tokenizer)

    by_length = sorted(splits["train"], key=lambda example: len(example["input_ids"]))
    features = []
    labels = []
    for start in range(0, len(by_length), ENCODING_BATCH_SIZE):
        batch = collator(by_length[start : start + ENCODING_BATCH_SIZE]).to(args.device)
        with torch.no_grad():
            features.append(model.features(batch["input_ids"], batch["attention_mask"]))
        labels.append(batch["labels"])
    model.head.place_labels(torch.cat(features), torch.cat(labels))
    return train_flat(model, args, collator, splits)


def main() -> None:
    own_args = take_own_arguments(__doc__)
    args, options = parse_arguments()
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    splits, names = prepare(options, tokenizer)
    if own_args.head == "flat":
        accuracy = fine_tune_flat(options.model, args, tokenizer, splits, names)
    else:
        model = MixedRadixForSequenceClassification.from_pretrained(options.model, label_names=names)
        trainer = MixedRadixTrainer(
            model, args, train_dataset=splits["train"], eval_dataset=splits["validation"], processing_class=tokenizer
        )
        accuracy = train_ours(trainer, splits)
    data = options.dataset if options.train_file is None else options.train_file.resolve().parent.name
    report(own_args, "fine_tuning", ["data", "head"], [{"data": data, "head": own_args.head, **accuracy}])


if __name__ == "__main__":
    main()
