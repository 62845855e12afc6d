"""What the labels' texts give: with two examples a label, with all examples, and for labels that have none.

The data set needs one label an example, and a labels.jsonl.gz. The held-out examples are its validation ones, less
those of withheld labels. `frozen` is all-MiniLM-L6-v2, and `hybrid` is that with n-grams.
"""

import argparse
import random
import tempfile

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase, set_seed

import hf_mixradix as mr
from hf_mixradix.fitting.collator import padding_collator
from hf_mixradix.fitting.label_texts import LabelTexts

from .common import MINILM, parser, percent, report
from .features import SPLITS, Example, first_of_each_label, labels_of, load_features, read_examples, texts_of
from .results import Measurements

WITHHELD_SHARE = 0.1

# Chosen by hand.
EPOCHS = 4
LARGE_BATCH_ABOVE_EXAMPLES = 10_000


def tokenized(examples: list[Example], tokenizer: PreTrainedTokenizerBase) -> list[Example]:
    found = []
    for example, ids in zip(examples, tokenizer(texts_of(examples))["input_ids"], strict=True):
        found.append({"input_ids": ids, "labels": example["label"]})
        if "features" in example:
            found[-1]["features"] = example["features"]
    return found


def train_and_predict(
    model: mr.MixedRadixForSequenceClassification, train: list[Example], held_out: list[Example], test: list[Example]
) -> list[str]:
    tokenizer = model.processing_class
    with tempfile.TemporaryDirectory() as folder:
        args = mr.MixedRadixTrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=256 if len(train) > LARGE_BATCH_ABOVE_EXAMPLES else 32,
            per_device_eval_batch_size=256,
            num_train_epochs=EPOCHS,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = mr.MixedRadixTrainer(
            model,
            args,
            data_collator=padding_collator(model),
            train_dataset=tokenized(train, tokenizer),
            eval_dataset=tokenized(held_out, tokenizer),
            processing_class=tokenizer,
        )
        trainer.train()
        predicted = trainer.predict(tokenized(test, tokenizer)).predictions.argmax(-1)
    return [model.config.id2label[label] for label in predicted]


class Experiment:
    """Trains one kind of model on parts of a data set."""

    def __init__(self, args: argparse.Namespace, backbone: str) -> None:
        folder = args.data / args.set
        self.data_name = args.set
        self.backbone = backbone
        self.examples = {split: read_examples(folder, split) for split in SPLITS}
        self.test = self.examples[args.split]
        self.label_texts = {entry["label"]: entry["text"] for entry in read_examples(folder, "labels")}
        self.label_names = sorted(set(labels_of(self.examples["train"])))
        self.encoded_label_texts: LabelTexts | None = None
        if backbone != "ngrams":
            for split, (features, _) in load_features(args.set, args.data, args.cache, args.device).items():
                for example, vector in zip(self.examples[split], features, strict=True):
                    example["features"] = vector

    def new_model(self, train: list[Example], with_texts: bool) -> mr.MixedRadixForSequenceClassification:
        label_texts = self.label_texts if with_texts else None
        options = {"label_names": self.label_names, "label_texts": label_texts}
        if self.backbone == "ngrams":
            backbone, tokenizer = mr.fit_ngrams(texts_of(train), label_texts=label_texts)
            model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, **options)
            model.processing_class = tokenizer
            return model
        hybrid = self.backbone == "hybrid"
        model = mr.MixedRadixForSequenceClassification.from_pretrained(MINILM, ngrams=hybrid, **options)
        model.backbone.requires_grad_(False)
        model.processing_class = AutoTokenizer.from_pretrained(MINILM)
        if with_texts:  # The frozen backbone encodes the texts once for all runs.
            if self.encoded_label_texts is None:
                self.encoded_label_texts = LabelTexts(model)
            model.label_text_cache = self.encoded_label_texts
        return model

    def right(self, train: list[Example], with_texts: bool) -> Tensor:
        """Train a model, and return whether each test example gets its label."""
        set_seed(0)
        model = self.new_model(train, with_texts)
        seen = set(labels_of(train))
        held_out = [example for example in self.examples["validation"] if example["label"] in seen]
        predicted = train_and_predict(model, train, held_out, self.test)
        return torch.tensor([ours == true for ours, true in zip(predicted, labels_of(self.test), strict=True)])

    def results(self) -> list[Measurements]:
        train = self.examples["train"]
        two_a_label = list(first_of_each_label(train, 2))
        withheld = set(random.Random(0).sample(self.label_names, round(WITHHELD_SHARE * len(self.label_names))))
        is_withheld = torch.tensor([label in withheld for label in labels_of(self.test)])
        after_all = self.right(train, with_texts=True)
        after_withholding = self.right([one for one in train if one["label"] not in withheld], with_texts=True)
        figures = {
            "two a label": {
                "top-1 without texts": percent(self.right(two_a_label, with_texts=False)),
                "top-1 with texts": percent(self.right(two_a_label, with_texts=True)),
            },
            "all": {
                "top-1 without texts": percent(self.right(train, with_texts=False)),
                "top-1 with texts": percent(after_all),
            },
        }
        parts = {"those of the withheld labels": is_withheld, "those of the other labels": ~is_withheld}
        for name, chosen in parts.items():
            figures[name] = {
                "top-1 with texts": percent(after_all[chosen]),
                "top-1 with a tenth withheld": percent(after_withholding[chosen]),
            }
        experiment = {"data": self.data_name, "backbone": self.backbone}
        return [{**experiment, "examples": name, **row} for name, row in figures.items()]


def main() -> None:
    backbones = ["ngrams", "frozen", "hybrid"]
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--set", default="onet")
    arguments.add_argument("--split", default="test", choices=("validation", "test"))
    arguments.add_argument("--backbones", nargs="+", default=backbones, choices=backbones)
    args = arguments.parse_args()
    rows = []
    for backbone in args.backbones:
        rows += Experiment(args, backbone).results()
    report(args, "label_texts", ["data", "backbone", "examples"], rows)


if __name__ == "__main__":
    main()
