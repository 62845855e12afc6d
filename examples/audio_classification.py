"""Name the pitch of a synthesised note, among 360 steps of a tenth of a semitone, with a small audio Transformer.

python examples/audio_classification.py --output-dir out
"""

import json
from typing import Any

import numpy as np
import torch
import transformers as tf

import hf_mixradix as mr

RATE = 16_000
SEMITONES = mr.Binning(48, 83.9, 360)  # MIDI note numbers


def notes(count: int, seed: int, extractor: Any) -> list[dict[str, Any]]:
    """Return quarter-second notes with random overtones and noise."""
    random, time, rows = np.random.default_rng(seed), np.arange(RATE // 4) / RATE, []
    for pitch in random.uniform(48, 83.9, count):
        overtones = np.sin(2 * np.pi * 440 * 2 ** ((pitch - 69) / 12) * np.arange(1, 6)[:, None] * time)
        wave = random.uniform(0.2, 1, 5) / np.arange(1, 6) @ overtones + random.normal(0, 0.05, len(time))
        features = extractor(wave, sampling_rate=RATE, return_tensors="pt")["input_values"][0]
        rows.append({"input_values": features, "labels": SEMITONES.to_labels(pitch)})
    return rows


def pitch_error(prediction: tf.EvalPrediction) -> dict[str, float]:
    errors = SEMITONES.to_values(prediction.predictions.argmax(-1)) - SEMITONES.to_values(prediction.label_ids)
    return {"semitones_off": float(errors.abs().mean())}


def main() -> None:
    parser = tf.HfArgumentParser(mr.MixedRadixTrainingArguments, description=__doc__)
    parser.set_defaults(max_steps=600, learning_rate=2e-3, per_device_train_batch_size=64, save_strategy="no")
    (args,) = parser.parse_args_into_dataclasses()
    torch.manual_seed(args.seed)
    extractor = tf.ASTFeatureExtractor(num_mel_bins=64, max_length=16)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 128}
    backbone = tf.ASTModel(tf.ASTConfig(num_mel_bins=64, max_length=16, frequency_stride=4, **sizes))
    model = mr.MixedRadixForAudioClassification.from_backbone(backbone, **SEMITONES.head_options)
    data = notes(4000, 0, extractor), notes(500, 1, extractor)
    trainer = mr.MixedRadixTrainer(model, args, tf.default_data_collator, *data, extractor, compute_metrics=pitch_error)
    trainer.train()
    print(json.dumps(trainer.evaluate(), indent=1))
    trainer.save_model()


if __name__ == "__main__":
    main()
