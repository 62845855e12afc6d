"""A small Transformer learns the direction from a player to a target, with a flat head and with 17 outputs."""

import math
import tempfile
import time
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForSequenceClassification, BertConfig, BertForSequenceClassification, BertModel

from .codes.binning import Binning
from .models import MixedRadixForSequenceClassification
from .training.trainer import MixedRadixTrainer

WIDTH = 64
DIRECTIONS = Binning(0, 360, 360, "circular")
BATCH_SIZE = 256


def directions(count: int, seed: int, noise: float = 0.0) -> dict[str, Tensor]:
    """Return a batch of two embedded positions each, and the direction between them with `noise` degrees of error."""
    generator = torch.Generator().manual_seed(seed)
    angles, distances, *player = torch.rand(4, count, generator=generator)
    start = torch.stack(player, dim=1) - 0.5
    step = torch.view_as_real(torch.polar(0.5 + distances / 2, 2 * math.pi * angles))
    embedding = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0)) / 100
    labels = DIRECTIONS.to_labels(360 * angles + noise * torch.randn(count, generator=generator))
    return {"inputs_embeds": torch.stack([start, start + step], dim=1) @ embedding, "labels": labels}


def backbone_config(**options: Any) -> BertConfig:
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 2 * WIDTH}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertConfig(vocab_size=2, max_position_embeddings=2, **sizes, **no_dropout, **options)  # type: ignore[arg-type]


def angular_errors(predicted: Tensor, labels: Tensor) -> Tensor:
    return ((predicted - labels + 180) % 360 - 180).abs().float()


def run_demo(steps: int) -> None:
    """Train both models through the Trainer, save and reload them, and print how they do on new examples."""
    transformers.utils.logging.disable_progress_bar()
    transformers.set_seed(0)
    flat = BertForSequenceClassification(backbone_config(num_labels=360))
    backbone = BertModel(backbone_config())
    ours = MixedRadixForSequenceClassification.from_backbone(backbone, **DIRECTIONS.head_options)
    train, test = directions(200_000, seed=1), directions(10_000, seed=2)
    lines = ["head         outputs  head parameters  accuracy  mean error  training"]
    for name, model, outputs, trainer_class in (
        ("flat", flat, 360, transformers.Trainer),
        ("mixed-radix", ours, sum(ours.head.radices), MixedRadixTrainer),
    ):
        print(f"Training the {name} model for {steps:,} steps", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            args = transformers.TrainingArguments(
                folder,
                max_steps=steps,
                per_device_train_batch_size=BATCH_SIZE,
                learning_rate=5e-3,
                warmup_steps=0.05,
                logging_strategy="no",
                save_strategy="no",
                report_to="none",
                remove_unused_columns=False,
                dataloader_pin_memory=False,
            )
            start = time.perf_counter()
            trainer = trainer_class(
                model, args, lambda rows: {key: values[rows] for key, values in train.items()}, range(200_000)
            )
            trainer.train()
            seconds = time.perf_counter() - start
            trainer.save_model()
            reloaded = AutoModelForSequenceClassification.from_pretrained(folder)
        with torch.no_grad():
            errors = angular_errors(reloaded(inputs_embeds=test["inputs_embeds"]).logits.argmax(-1), test["labels"])
        size = sum(parameter.numel() for parameter in reloaded.classifier.parameters())
        accuracy = float((errors == 0).float().mean())
        lines.append(f"{name:<12}{outputs:>8}{size:>17,}{accuracy:>10.1%}{errors.mean():>8.2f} deg{seconds:>8.0f} s")
    print("", *lines, sep="\n")
