"""The models and images that the training tests share."""

import torch
import transformers as tf

import hf_mixradix as mr


def load(backbone, **options):
    torch.manual_seed(0)
    return mr.MixedRadixForSequenceClassification.from_pretrained(backbone, **options)


def vision_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = tf.ViTConfig(image_size=8, patch_size=4, hidden_dropout_prob=0.1, **sizes)
    return mr.MixedRadixForImageClassification.from_backbone(tf.ViTModel(config), num_labels=4000)


def images():
    return [{"pixel_values": torch.randn(3, 8, 8), "labels": label} for label in range(40)]
