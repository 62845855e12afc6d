"""The peer of examples/text_classification.py: the same run with a flat head, at a given rate of its own.

Takes the example's flags. The flat head has centred, normalised features and starts from class means.
"""

import json
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding, Trainer, set_seed

from examples.text_classification import parse_arguments, prepare

from .baselines import Flat
from .common import hit_rates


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


def train_flat(model: Any, args: Any, collate: Any, splits: Any) -> None:
    """Train with a rate for the head, and print the accuracy on validation and test."""
    if args.head_learning_rate is None:
        raise SystemExit("give the flat head's rate with --head_learning_rate, and tune it on validation")
    groups = [
        {"params": model.backbone.parameters()},
        {"params": model.head.parameters(), "lr": args.head_learning_rate},
    ]
    optimizer = torch.optim.AdamW(groups, args.learning_rate, weight_decay=args.weight_decay, fused=True)
    trainer = Trainer(model, args, collate, splits["train"], optimizers=(optimizer, None))
    trainer.train()
    outputs = {split: trainer.predict(splits[split]) for split in ("validation", "test")}
    print(json.dumps({name: hit_rates(*map(torch.tensor, output[:2])) for name, output in outputs.items()}))


def main() -> None:
    args, options = parse_arguments()
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    splits, names = prepare(options, tokenizer)
    ids = {name: index for index, name in enumerate(names)}
    splits = splits.map(lambda row: {"label": ids[row["labels"]]}, remove_columns="labels")

    model, collate = FlatModel(options.model, len(names)).to(args.device), DataCollatorWithPadding(tokenizer)
    rows: list[Any] = sorted(splits["train"], key=lambda row: len(row["input_ids"]))
    batches = [collate(rows[start : start + 128]).to(args.device) for start in range(0, len(rows), 128)]
    with torch.no_grad():
        features = torch.cat([model.features(batch["input_ids"], batch["attention_mask"]) for batch in batches])
    model.head.place_labels(features, torch.cat([batch["labels"] for batch in batches]))

    train_flat(model, args, collate, splits)


if __name__ == "__main__":
    main()
