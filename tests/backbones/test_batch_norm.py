import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import arguments

Model = mr.MixedRadixForImageClassification


def images(each, seed):
    """Faint patterns on a bright ground, whose statistics are far from a new BatchNorm layer's."""
    patterns = torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(8).repeat_interleave(each)
    noise = torch.randn(len(labels), 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    return {"pixel_values": 3 + 0.2 * patterns[labels] + 0.02 * noise, "labels": labels}


TRAIN = [{"pixel_values": image, "labels": label} for image, label in zip(*images(8, 1).values(), strict=True)]


def accuracy(model):
    test = images(8, 2)
    return (model.eval()(test["pixel_values"]).logits.argmax(1) == test["labels"]).float().mean()


@pytest.fixture
def backbone(tmp_path):
    tf.ResNetModel(tf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])).save_pretrained(tmp_path / "net")
    return tmp_path / "net"


@pytest.mark.parametrize("frozen", [False, True])
def test_training_keeps_the_placed_start_and_the_pretrained_statistics(tmp_path, backbone, frozen):
    model = Model.from_pretrained(backbone, num_labels=8)
    model.backbone.requires_grad_(not frozen)
    before = {name: buffer.clone() for name, buffer in model.backbone.named_buffers()}
    mr.MixedRadixTrainer(model, arguments(tmp_path, max_steps=12), train_dataset=TRAIN).train()
    assert accuracy(model) > 0.95
    assert_close(dict(model.backbone.named_buffers()), before)
    model.save_pretrained(tmp_path / "saved")
    assert not Model.from_pretrained(tmp_path / "saved").train().backbone.embedder.embedder.normalization.training


def test_statistics_that_will_be_trained_are_estimated_before_placement(backbone):
    model = Model.from_pretrained(backbone, num_labels=8, freeze_batch_norm=False)
    model.place_labels(TRAIN, batch_size=64, progress=False)
    layer, batch = model.backbone.embedder.embedder.normalization, {"pixel_values": images(8, 1)["pixel_values"]}
    assert (layer.momentum, layer.training) == (0.1, False)
    assert_close(model.encode(batch)[0], model.train().encode(batch)[0], atol=0.02, rtol=0.02)
    assert layer.training


def test_an_untrained_backbone_learns_its_statistics(backbone):
    model = Model.from_backbone(tf.ResNetModel(tf.AutoConfig.from_pretrained(backbone)), num_labels=8)
    assert model.train().backbone.embedder.embedder.normalization.training
