"""Train a small ResNet from scratch on images, or to tell by how many degrees an image is turned.

    python examples/image_classification.py FOLDER --output-dir out
    python examples/image_classification.py FOLDER --output-dir out --rotation

FOLDER holds train.parquet, validation.parquet and test.parquet, with an `image` and a `label` column.
"""

import argparse
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from transformers import EvalPrediction, HfArgumentParser, ResNetConfig, ResNetModel, set_seed

from hf_mixradix import Binning, MixedRadixForImageClassification, MixedRadixTrainer, MixedRadixTrainingArguments

SIZE = 28
EPOCHS = 6
ANGLES = Binning(0, 360, 360, "circular")

Example = dict[str, Tensor | str | int]


def read_images(path: Path) -> list[Example]:
    """Return examples with `[1, SIZE, SIZE]` grey images, in which ink is 1 and paper is 0."""
    table = pd.read_parquet(path)
    examples = []
    for encoded, label in zip(table["image"], table["label"], strict=True):
        image = Image.open(io.BytesIO(encoded["bytes"])).convert("L")
        image = ImageOps.invert(image).resize((SIZE, SIZE), Image.BILINEAR)
        pixels = torch.from_numpy(np.array(image, np.float32) / 255)
        examples.append({"pixel_values": pixels.unsqueeze(0), "labels": label})
    return examples


def turn(examples: list[Example]) -> dict[str, Tensor]:
    """Make a batch of images turned by random angles, which are the labels."""
    images = torch.stack([example["pixel_values"] for example in examples])
    angles = 360 * torch.rand(len(examples))
    cos = angles.deg2rad().cos()
    sin = angles.deg2rad().sin()
    no_shift = torch.zeros_like(angles)
    rotations = torch.stack([cos, -sin, no_shift, sin, cos, no_shift], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(rotations, images.shape, align_corners=False)
    turned = F.grid_sample(images, grid, align_corners=False)
    return {"pixel_values": turned, "labels": ANGLES.to_labels(angles)}


def angle_metrics(prediction: EvalPrediction) -> dict[str, float]:
    differences = prediction.predictions.argmax(-1) - prediction.label_ids
    errors = np.abs((differences + 180) % 360 - 180)  # The shorter way round.
    return {"median_error": float(np.median(errors)), "within_15_degrees": float((errors <= 15).mean())}


def set_up() -> tuple[MixedRadixTrainingArguments, argparse.Namespace, dict[str, list[Example]], ResNetModel]:
    """Return the Trainer's arguments, this script's options, the data's splits and an untrained backbone."""
    parser = HfArgumentParser(MixedRadixTrainingArguments, description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rotation", action="store_true")
    parser.set_defaults(
        learning_rate=3e-3,
        per_device_train_batch_size=128,
        per_device_eval_batch_size=256,
        num_train_epochs=EPOCHS,
        save_strategy="no",
    )
    args, options = parser.parse_args_into_dataclasses()
    set_seed(args.seed)
    splits = {name: read_images(options.folder / f"{name}.parquet") for name in ("train", "validation", "test")}
    config = ResNetConfig(num_channels=1, embedding_size=32, hidden_sizes=[48, 128], depths=[1, 1], layer_type="basic")
    return args, options, splits, ResNetModel(config)


def main() -> None:
    args, options, splits, backbone = set_up()
    if options.rotation:
        for examples in splits.values():
            for example in examples:
                del example["labels"]  # The collator makes new ones.
        head_options = {**ANGLES.head_options, "neighbour_smoothing": 0.3}
        collator = turn
        compute_metrics = angle_metrics
    else:
        head_options = {"label_names": sorted({example["labels"] for example in splits["train"]})}
        collator = None
        compute_metrics = None

    model = MixedRadixForImageClassification.from_backbone(backbone, **head_options)
    trainer = MixedRadixTrainer(
        model,
        args,
        data_collator=collator,
        train_dataset=splits["train"],
        eval_dataset=splits["validation"],
        compute_metrics=compute_metrics,
    )
    trainer.train()
    results = {name: trainer.evaluate(splits[name]) for name in ("validation", "test")}
    print(json.dumps(results, indent=1))
    trainer.save_model()


if __name__ == "__main__":
    main()
