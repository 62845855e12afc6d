"""A classifier whose backbone trains from scratch: its centre, its rate, and what placement keeps."""

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.heads.tree.centring import MOMENTUM, Centring
from tests.helpers import arguments, comparable_state, random_head, rows, tiny_model, tokenizer, trainer
from tests.training.tiny_models import load


def test_a_batch_is_centred_on_its_labelled_examples_and_the_centre_follows_each_step():
    tree = random_head(10).tree
    centre = tree.centre.clone()
    centring = Centring(tree)
    features = (5 + torch.randn(40, 16)).requires_grad_()
    labels = torch.arange(40).masked_fill(torch.arange(40) >= 36, -100)
    centred = centring(features, labels)
    assert_close(centred[:36].mean(0), centre, atol=1e-5, rtol=0)
    assert_close(torch.autograd.grad(centred[:36].sum(), features)[0], torch.zeros(40, 16))
    assert_close(tree.centre, centre)
    centring.step()
    centring.step()  # With no examples, it stays.
    assert_close(tree.centre, centre.lerp(features[:36].mean(0), MOMENTUM))


def test_small_batches_still_accumulate_to_a_large_one(tmp_path):
    states = []
    for size in (16, 4):
        model = tiny_model(num_labels=30)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 16 // size, "max_steps": 2}
        trainer(model, tmp_path, rows(30, 32), adam_epsilon=1e-3, **options).train()
        assert model.centring is None
        states.append(comparable_state(model))
    assert_close(*states, atol=2e-5, rtol=1e-4)


def test_a_run_resumes_exactly_even_in_a_model_that_was_loaded_from_its_checkpoint(tmp_path):
    def start(model):
        options = {"per_device_train_batch_size": 32, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        return trainer(model, tmp_path, rows(10, 64), **options)

    unbroken = start(tiny_model(num_labels=10))
    unbroken.train()
    checkpoint = str(tmp_path / "checkpoint-2")
    resumed = start(load(checkpoint))
    centre = resumed.model.head.tree.centre.clone()
    resumed.train(checkpoint)
    assert not resumed.model.head.tree.centre.equal(centre)
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)


def test_a_pretrained_backbone_keeps_its_centre_and_rate(tmp_path, backbone):
    model = load(backbone, num_labels=10)
    data = rows(10, 64)
    model.place_labels(data, progress=False)
    centre = model.head.tree.centre.clone()
    training = trainer(model, tmp_path, data, per_device_train_batch_size=32, max_steps=1)
    training.train()
    assert model.head.tree.centre.equal(centre)
    assert training.optimizer.param_groups[-1]["initial_lr"] == mr.head_learning_rate(model.head, 32)


@pytest.mark.parametrize("is_skewed", [False, True])
def test_placement_restarts_the_head_if_the_median_label_had_few_examples(tmp_path, is_skewed):
    data = rows(8, 64)
    if is_skewed:
        data += [data[0]] * 400
    restarts = []

    class Recorder(tf.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            restarts.append(not model.head.is_trained)

    args = arguments(tmp_path, max_steps=3, placement_warmup_steps=2, per_device_train_batch_size=32)
    training = mr.MixedRadixTrainer(tiny_model(num_labels=8), args, train_dataset=data, processing_class=tokenizer())
    training.add_callback(Recorder())
    training.train()
    assert restarts[2] == is_skewed
