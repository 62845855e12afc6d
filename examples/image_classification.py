"""Train a small ResNet from scratch on images, or to tell by how many degrees an image is turned.

    python examples/image_classification.py FOLDER --output-dir out
    python examples/image_classification.py FOLDER --output-dir out --rotation

FOLDER holds train.parquet, validation.parquet and test.parquet, with an `image` and a `label` column.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image, ImageOps

from hf_mixradix import Binning, MixedRadixForImageClassification, MixedRadixTrainer, MixedRadixTrainingArguments

SIZE = 28
ANGLES = Binning(0, 360, 360, "circular")


def read_images(path: Path) -> list[dict[str, Any]]:
    """Return rows of grey images in which ink is 1 and paper is 0."""
    table, rows = pd.read_parquet(path), []
    for image, label in zip(table["image"], table["label"], strict=True):
        grey = ImageOps.invert(Image.open(io.BytesIO(image["bytes"])).convert("L")).resize((SIZE, SIZE), Image.BILINEAR)
        rows.append({"pixel_values": torch.from_numpy(np.array(grey, np.float32) / 255)[None], "labels": label})
    return rows


def turn(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Make a batch of images turned by random angles, which are the labels."""
    images, angles = torch.stack([row["pixel_values"] for row in rows]), 360 * torch.rand(len(rows))
    cos, sin = angles.deg2rad().cos(), angles.deg2rad().sin()
    grid = F.affine_grid(torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).view(-1, 2, 3), images.shape, False)
    return {"pixel_values": F.grid_sample(images, grid, align_corners=False), "labels": ANGLES.to_labels(angles)}


def angle_metrics(prediction: tf.EvalPrediction) -> dict[str, float]:
    errors = np.abs((prediction.predictions.argmax(-1) - prediction.label_ids + 180) % 360 - 180)
    return {"median_error": float(np.median(errors)), "within_15_degrees": float((errors <= 15).mean())}


def set_up() -> tuple[MixedRadixTrainingArguments, Any, dict[str, Any], tf.ResNetModel]:
    parser = tf.HfArgumentParser(MixedRadixTrainingArguments, description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rotation", action="store_true")
    sizes = {"per_device_train_batch_size": 128, "per_device_eval_batch_size": 256, "num_train_epochs": 6}
    parser.set_defaults(learning_rate=3e-3, save_strategy="no", **sizes)
    args, options = parser.parse_args_into_dataclasses()
    tf.set_seed(args.seed)
    splits = {name: read_images(options.folder / f"{name}.parquet") for name in ("train", "validation", "test")}
    config = tf.ResNetConfig(
        num_channels=1, embedding_size=32, hidden_sizes=[48, 128], depths=[1, 1], layer_type="basic"
    )
    return args, options, splits, tf.ResNetModel(config)


def main() -> None:
    args, options, splits, backbone = set_up()
    names = sorted({row["labels"] for row in splits["train"]})
    labels = {**ANGLES.head_options, "neighbour_smoothing": 0.3} if options.rotation else {"label_names": names}
    if options.rotation:
        splits = {name: [{"pixel_values": row["pixel_values"]} for row in rows] for name, rows in splits.items()}
    trainer = MixedRadixTrainer(
        MixedRadixForImageClassification.from_backbone(backbone, **labels),
        args,
        data_collator=turn if options.rotation else None,
        train_dataset=splits["train"],
        eval_dataset=splits["validation"],
        compute_metrics=angle_metrics if options.rotation else None,
    )
    trainer.train()
    print(json.dumps({name: trainer.evaluate(splits[name]) for name in ("validation", "test")}, indent=1))
    trainer.save_model()


if __name__ == "__main__":
    main()
