"""Name the pitch of a synthesised note, among 360 steps of a tenth of a semitone, with a small audio Transformer.

python examples/audio_classification.py --output-dir out
"""

import json

import numpy as np
import torch
from torch import Tensor
from transformers import (
    ASTConfig,
    ASTFeatureExtractor,
    ASTModel,
    EvalPrediction,
    HfArgumentParser,
    default_data_collator,
)

from hf_mixradix import Binning, MixedRadixForAudioClassification, MixedRadixTrainer, MixedRadixTrainingArguments

SAMPLING_RATE = 16_000
MEL_BINS = 64
FRAMES = 16
# Pitches are MIDI note numbers, which count semitones. Note 69 is 440 Hz.
LOWEST_PITCH = 48
HIGHEST_PITCH = 83.9
PITCHES = Binning(LOWEST_PITCH, HIGHEST_PITCH, 360)
HARMONICS = np.arange(1, 6)


def synthesise(pitch: float, random: np.random.Generator) -> np.ndarray:
    """Return a quarter of a second of a note, with random overtones and noise."""
    time = np.arange(SAMPLING_RATE // 4) / SAMPLING_RATE
    angular_frequency = 2 * np.pi * 440 * 2 ** ((pitch - 69) / 12)
    partials = np.sin(angular_frequency * HARMONICS[:, None] * time)  # [harmonics, samples]
    amplitudes = random.uniform(0.2, 1, len(HARMONICS)) / HARMONICS
    noise = random.normal(0, 0.05, len(time))
    return amplitudes @ partials + noise


def make_notes(count: int, seed: int, extractor: ASTFeatureExtractor) -> list[dict[str, Tensor]]:
    random = np.random.default_rng(seed)
    examples = []
    for pitch in random.uniform(LOWEST_PITCH, HIGHEST_PITCH, count):
        wave = synthesise(pitch, random)
        spectrogram = extractor(wave, sampling_rate=SAMPLING_RATE, return_tensors="pt")["input_values"][0]
        examples.append({"input_values": spectrogram, "labels": PITCHES.to_labels(pitch)})
    return examples


def pitch_error(prediction: EvalPrediction) -> dict[str, float]:
    predicted = PITCHES.to_values(prediction.predictions.argmax(-1))
    true = PITCHES.to_values(prediction.label_ids)
    return {"semitones_off": float((predicted - true).abs().mean())}


def main() -> None:
    parser = HfArgumentParser(MixedRadixTrainingArguments, description=__doc__)
    parser.set_defaults(max_steps=600, learning_rate=2e-3, per_device_train_batch_size=64, save_strategy="no")
    (args,) = parser.parse_args_into_dataclasses()
    torch.manual_seed(args.seed)

    extractor = ASTFeatureExtractor(num_mel_bins=MEL_BINS, max_length=FRAMES)
    config = ASTConfig(
        num_mel_bins=MEL_BINS,
        max_length=FRAMES,
        frequency_stride=4,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=128,
    )
    model = MixedRadixForAudioClassification.from_backbone(ASTModel(config), **PITCHES.head_options)
    trainer = MixedRadixTrainer(
        model,
        args,
        data_collator=default_data_collator,
        train_dataset=make_notes(4000, seed=0, extractor=extractor),
        eval_dataset=make_notes(500, seed=1, extractor=extractor),
        processing_class=extractor,
        compute_metrics=pitch_error,
    )
    trainer.train()
    print(json.dumps(trainer.evaluate(), indent=1))
    trainer.save_model()


if __name__ == "__main__":
    main()
