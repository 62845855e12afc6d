"""What the labels' texts give: with two examples a label, with all rows, and for labels that have no example.

The data set needs one label a row, and a labels.jsonl.gz. Held-out rows are its validation rows, less those of
withheld labels. `frozen` is all-MiniLM-L6-v2.
"""

import random
import tempfile
from typing import Any

import torch
from transformers import AutoTokenizer, set_seed

import hf_mixradix as mr
from hf_mixradix.fitting.collator import padding_collator
from hf_mixradix.fitting.label_texts import LabelTexts

from .common import MINILM, parser, report
from .features import first_of_each_label, load_features, read_rows

Rows = list[dict[str, Any]]
WITHHELD = 0.1


def predictions(model: Any, train: Rows, held_out: Rows, test: Rows) -> list[str]:
    """Train a model, and return its label for each test row."""
    batch = 256 if len(train) > 10_000 else 32
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": batch, "per_device_eval_batch_size": 256, "num_train_epochs": 4}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
        args = mr.MixedRadixTrainingArguments(folder, use_cpu=True, **sizes, **quiet)
        trainer = mr.MixedRadixTrainer(model, args, padding_collator(model), train, held_out, model.processing_class)
        trainer.train()
        return [model.config.id2label[label] for label in trainer.predict(test).predictions.argmax(-1)]


class Runs:
    """Trains one kind of model on parts of a data set."""

    def __init__(self, options: Any, backbone: str) -> None:
        folder, self.backbone = options.data / options.set, backbone
        self.rows = {split: read_rows(folder / f"{split}.jsonl.gz") for split in ("train", "validation", "test")}
        self.texts = {row["label"]: row["text"] for row in read_rows(folder / "labels.jsonl.gz")}
        self.names, self.scored = sorted({row["label"] for row in self.rows["train"]}), self.rows[options.split]
        self.read: Any = None
        if backbone != "ngrams":
            for split, (features, _) in load_features(options.set, options.data, options.cache, options.device).items():
                for row, own in zip(self.rows[split], features, strict=True):
                    row["features"] = own

    def right(self, train: Rows, with_texts: bool) -> torch.Tensor:
        """Return whether each scored row gets its label."""
        set_seed(0)
        options = {"label_names": self.names, "label_texts": self.texts if with_texts else None}
        if self.backbone == "ngrams":
            titles = self.texts if with_texts else ()
            backbone, tokenizer = mr.fit_ngrams([row["text"] for row in train], label_texts=titles)
            model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, **options)
        else:
            model = mr.MixedRadixForSequenceClassification.from_pretrained(
                MINILM, ngrams=self.backbone == "both", **options
            )
            tokenizer = AutoTokenizer.from_pretrained(MINILM)
            model.backbone.requires_grad_(False)
        model.processing_class = tokenizer

        def encoded(rows: Rows) -> Rows:
            ids = tokenizer([row["text"] for row in rows])["input_ids"]
            kept = ({"features": row["features"]} if "features" in row else {} for row in rows)
            return [{"input_ids": a, "labels": row["label"], **b} for row, a, b in zip(rows, ids, kept, strict=True)]

        seen = {row["label"] for row in train}
        held_out = [row for row in self.rows["validation"] if row["label"] in seen]
        if with_texts and self.backbone != "ngrams":  # The frozen backbone reads the texts once for all runs.
            model.label_text_cache = self.read = self.read or LabelTexts(model)
        found = predictions(model, encoded(train), encoded(held_out), encoded(self.scored))
        return torch.tensor([label == row["label"] for label, row in zip(found, self.scored, strict=True)]) * 100.0

    def results(self) -> dict[str, Any]:
        train = self.rows["train"]
        few = list(first_of_each_label(train, 2))
        withheld = set(random.Random(0).sample(self.names, round(WITHHELD * len(self.names))))
        out = torch.tensor([row["label"] in withheld for row in self.scored])
        whole, partial = self.right(train, True), self.right([r for r in train if r["label"] not in withheld], True)
        found = {
            "2 a label": self.right(few, False),
            "2 a label, texts": self.right(few, True),
            "all rows": self.right(train, False),
            "all rows, texts": whole,
            "a tenth, trained": whole[out],
            "a tenth, withheld": partial[out],
            "the others, before": whole[~out],
            "the others, after": partial[~out],
        }
        return {"backbone": self.backbone} | {name: float(right.mean()) for name, right in found.items()}


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--set", default="onet")
    arguments.add_argument("--split", default="test", choices=("validation", "test"))
    arguments.add_argument("--backbones", nargs="+", default=["ngrams", "frozen", "both"])
    options = arguments.parse_args()
    report([Runs(options, backbone).results() for backbone in options.backbones], options.output)


if __name__ == "__main__":
    main()
