"""Real checkpoints: each loads by name, trains some steps, saves, reloads through its Auto class and serves."""

import tempfile
from typing import Any

import numpy as np
import torch
import transformers as tf
from PIL import Image

import hf_mixradix as mr
from hf_mixradix.models.saving import source_processor

from .common import parser, report

CHECKPOINTS = {
    "distilbert/distilbert-base-uncased": mr.MixedRadixForSequenceClassification,
    "distilbert/distilgpt2": mr.MixedRadixForSequenceClassification,
    "google-t5/t5-small": mr.MixedRadixForSequenceClassification,
    "microsoft/resnet-50": mr.MixedRadixForImageClassification,
    "facebook/dinov2-small": mr.MixedRadixForImageClassification,
    "openai/whisper-tiny": mr.MixedRadixForAudioClassification,
    "facebook/wav2vec2-base-960h": mr.MixedRadixForAudioClassification,
}
NAMES = ["first", "second", "third"]


def examples(modality: str, processor: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return three raw inputs, and the rows that label each with one of the names."""
    if modality == "text":
        processor.pad_token = processor.pad_token or processor.eos_token
        inputs: list[Any] = ["a cook", "the night nurse on the second ward", "welding is hot work"]
        rows = [dict(processor(text)) for text in inputs]
    elif modality == "image":
        inputs = [
            Image.new("RGB", (64, 64), "red"),
            Image.radial_gradient("L").convert("RGB"),
            Image.effect_noise((64, 64), 50).convert("RGB"),
        ]
        rows = [{"pixel_values": processor(image, return_tensors="pt")["pixel_values"][0]} for image in inputs]
    else:
        inputs = [
            np.sin(np.arange(16_000) * step ** (1 + np.arange(16_000) / 16_000), dtype=np.float32)
            for step in (0.05, 0.3, 0.9)
        ]
        batches = (processor(wave, sampling_rate=16_000, return_tensors="pt") for wave in inputs)
        rows = [{name: values[0] for name, values in batch.items()} for batch in batches]
    return inputs, [{**row, "label": name} for row, name in zip(rows, NAMES, strict=True)]


def check(name: str, device: torch.device) -> dict[str, Any]:
    model = CHECKPOINTS[name].from_pretrained(name, label_names=NAMES)
    processor = source_processor(model)
    inputs, rows = examples(model.modality, processor)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": device.type == "cpu"}
        args = tf.TrainingArguments(folder, max_steps=2, learning_rate=1e-5, **quiet)
        collator = None if model.modality == "text" else tf.default_data_collator
        trainer = mr.MixedRadixTrainer(model, args, collator, rows, processing_class=processor)
        trainer.train()
        trainer.save_model()
        before = torch.tensor(trainer.predict(rows).predictions).exp().amax(1)
        serve = mr.pipeline(model.task, model=folder, device=device)
        alone, together = ([found[0] for found in serve(inputs, top_k=1, batch_size=size)] for size in (1, 3))
    scores = torch.tensor([[found["score"] for found in run] for run in (alone, together)])
    return {
        "checkpoint": name,
        "pooling": model.config.pooling,
        "width": model.config.hidden_size,
        "right of 3": sum(found["label"] == label for found, label in zip(alone, NAMES, strict=True)),
        "change on reloading": float((scores[0] - before).abs().max()),
        "change from batching": float((scores[0] - scores[1]).abs().max()),
    }


def main() -> None:
    args = parser(__doc__).parse_args()
    report([check(name, args.device) for name in CHECKPOINTS], args.output)


if __name__ == "__main__":
    main()
