"""Real checkpoints: each loads by name, trains some steps, saves, reloads through its Auto class and serves."""

import tempfile

import numpy as np
import torch
import transformers as tf
from numpy.typing import NDArray
from PIL import Image

import hf_mixradix as mr
from hf_mixradix.models.saving import source_processor

from .common import parser, report
from .features import Example
from .results import Measurements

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
SAMPLING_RATE = 16_000


def text_examples(tokenizer: tf.PreTrainedTokenizerBase) -> tuple[list[str], list[Example]]:
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    texts = ["a cook", "the night nurse on the second ward", "welding is hot work"]
    return texts, [dict(tokenizer(text)) for text in texts]


def image_examples(processor: tf.BaseImageProcessor) -> tuple[list[Image.Image], list[Example]]:
    images = [
        Image.new("RGB", (64, 64), "red"),
        Image.radial_gradient("L").convert("RGB"),
        Image.effect_noise((64, 64), 50).convert("RGB"),
    ]
    return images, [{"pixel_values": processor(image, return_tensors="pt")["pixel_values"][0]} for image in images]


def audio_examples(processor: tf.SequenceFeatureExtractor) -> tuple[list[NDArray[np.float32]], list[Example]]:
    samples = np.arange(SAMPLING_RATE)
    chirps = [np.sin(samples * step ** (1 + samples / SAMPLING_RATE), dtype=np.float32) for step in (0.05, 0.3, 0.9)]
    batches = [processor(chirp, sampling_rate=SAMPLING_RATE, return_tensors="pt") for chirp in chirps]
    return chirps, [{name: values[0] for name, values in batch.items()} for batch in batches]


EXAMPLES = {"text": text_examples, "image": image_examples, "audio": audio_examples}
"""For each modality, a function that returns three raw inputs, and the same as the model takes them."""


def check(name: str, device: torch.device) -> Measurements:
    model = CHECKPOINTS[name].from_pretrained(name, label_names=NAMES)
    processor = source_processor(model)
    inputs, unlabelled = EXAMPLES[model.modality](processor)
    examples = [{**example, "label": label} for example, label in zip(unlabelled, NAMES, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": device.type == "cpu"}
        args = tf.TrainingArguments(folder, max_steps=2, learning_rate=1e-5, **quiet)
        collator = None if model.modality == "text" else tf.default_data_collator
        trainer = mr.MixedRadixTrainer(model, args, collator, examples, processing_class=processor)
        trainer.train()
        trainer.save_model()
        before = torch.tensor(trainer.predict(examples).predictions).exp().amax(1)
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
    report(args, "pretrained", ["checkpoint"], [check(name, args.device) for name in CHECKPOINTS])


if __name__ == "__main__":
    main()
