import torch
from torch.testing import assert_close

from hf_mixradix.backbones.batches import batches, is_batch
from hf_mixradix.fitting.dataset_encoder import DatasetEncoder
from tests.helpers import tiny_model

LENGTHS = [3, 40, 5, 4, 12, 3, 11, 6]
EXAMPLES = [{"input_ids": [5 + index] * length, "labels": index} for index, length in enumerate(LENGTHS)]


def test_examples_of_similar_length_share_a_batch():
    made = [batch() for batch in batches(EXAMPLES, lambda examples: [len(one["input_ids"]) for one in examples], 3)]
    assert made == [[40, 12, 11], [6, 5, 4], [3, 3]]


def test_features_come_back_in_the_order_of_the_examples():
    sampler = DatasetEncoder(tiny_model(num_labels=8), batch_size=3, progress=False)
    features, labels = sampler.features(EXAMPLES)
    assert labels.tolist() == list(range(8))
    for example, found in zip(EXAMPLES, features, strict=True):
        assert_close(found, sampler.features([example])[0][0])


def test_a_spectrogram_is_an_example_and_not_a_batch_of_waveforms():
    for labels in ({}, {"labels": 3}, {"label": "dog"}, {"labels": torch.arange(4)}, {"label": ["dog"] * 4}):
        assert not is_batch({"input_values": torch.zeros(1024, 128)} | labels)
        assert is_batch({"input_values": torch.zeros(4, 400)} | labels)
