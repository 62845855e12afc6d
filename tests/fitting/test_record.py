"""What was fitted holds for the weights that it was fitted to, however they change, and for no others."""

import copy
import json
import pickle
import random

import pytest
import torch
from torch.testing import assert_close

import hf_mixradix as mr
from tests import helpers

Model = mr.MixedRadixForSequenceClassification


def word(chance):
    return "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=6))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A calibrated n-gram model, its tokenizer, and its training and held-out examples."""
    chance = random.Random(0)
    torch.manual_seed(0)
    keys = {f"c{index}": word(chance) for index in range(30)}
    pairs = [(f"{keys[name]} {word(chance)}", name) for name in chance.choices(list(keys), k=1200)]
    pairs += [(f"{word(chance)} {word(chance)}", name) for name in chance.choices(list(keys), k=120)]
    chance.shuffle(pairs)
    backbone, tokenizer = mr.fit_ngrams([text for text, _ in pairs[:900]], hidden_size=32)
    model = Model.from_backbone(backbone, label_names=list(keys))
    examples = [{**tokenizer(text), "label": name} for text, name in pairs]
    args = helpers.arguments(tmp_path_factory.mktemp("run"), num_train_epochs=1, per_device_train_batch_size=64)
    mr.MixedRadixTrainer(model, args, None, examples[:900], examples[900:], tokenizer).train()
    return model.eval(), tokenizer, examples[:900], examples[900:]


def fused_step(parameters):
    parameters = list(parameters)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(parameters, 0.01, fused=True).step()


def one_value(model):
    model.backbone.table.weight.data[17, 3] += 0.05


def swap_backbone(model):
    other = copy.deepcopy(model.backbone)
    other.table.weight.data.neg_()
    model.backbone = other


CHANGES = {
    "a fused step of the head": lambda model: fused_step(model.head.parameters()),
    "a fused step of the backbone": lambda model: fused_step(model.backbone.parameters()),
    "one value, through data": one_value,
    "another backbone": swap_backbone,
    "a buffer": lambda model: model.backbone.table.idf.mul_(torch.rand_like(model.backbone.table.idf)),
    "removing labels": lambda model: model.remove_labels([f"c{index}" for index in range(15)]),
    "adding labels": lambda model: model.add_labels([word(random.Random(seed)) for seed in range(60)]),
    "a small update": lambda model: model.update([{**model.processing_class("abcdef ghij"), "label": "c1"}]),
    "compressing": lambda model: model.compress(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_threshold_or_metric_outlives_a_change_and_probabilities_sum_to_one(trained, change, tmp_path):
    model, tokenizer = copy.deepcopy(trained[0]), trained[1]
    predictor = mr.Predictor(model, tokenizer)
    predictor.predict("abcdef", precision=0.8)
    assert model.fitted.metrics["accuracy"] > 0.8
    CHANGES[change](model)
    assert (model.calibration, model.fitted.metrics) == (None, {})
    with pytest.raises(ValueError, match="calibrated"):
        predictor.predict("abcdef", precision=0.8)
    logits = model(**tokenizer(["qzx vvk a"], return_tensors="pt")).logits
    assert logits.exp().sum().item() == pytest.approx(1, abs=1e-4)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "fitted.json").read_text())["calibration"] is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_copying_casting_and_reading_keep_the_record(trained, dtype, tmp_path):
    model = trained[0]
    model.save_pretrained(tmp_path)
    touched = copy.deepcopy(model)
    assert touched.calibration is not None
    touched.zero_grad()
    copies = touched, pickle.loads(pickle.dumps(model)), copy.deepcopy(model).to(dtype)
    for other in (*copies, Model.from_pretrained(tmp_path, dtype=dtype)):
        assert other.fitted == model.fitted


def test_the_record_holds_again_when_its_weights_come_back(trained):
    model = copy.deepcopy(trained[0])
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    fused_step(model.parameters())
    assert model.calibration is None
    model.load_state_dict(weights)
    assert model.fitted == trained[0].fitted


def test_a_refused_resume_or_edit_keeps_the_record(trained, tmp_path):
    model, tokenizer, train, _ = copy.deepcopy(trained)
    with pytest.raises(ValueError, match="not whole"):
        mr.MixedRadixTrainer(model, helpers.arguments(tmp_path), None, train, None, tokenizer).train("missing")
    with pytest.raises(ValueError, match="was removed"):
        model.update(train, add=["new"], remove=["c1"])
    assert (model.fitted, model.config.num_labels, len(model.removed_ids)) == (trained[0].fitted, 30, 0)


def test_another_models_record_is_not_believed_and_a_damaged_one_is_named(trained, tmp_path):
    other = copy.deepcopy(trained[0])
    one_value(other)
    other.save_pretrained(tmp_path)
    (tmp_path / "fitted.json").write_text(json.dumps(trained[0].fitted.to_dict()))
    assert Model.from_pretrained(tmp_path).calibration is None
    for damaged in ("{", "[]", json.dumps(trained[0].fitted.to_dict() | {"search": {"beam_width": 0}})):
        (tmp_path / "fitted.json").write_text(damaged)
        with pytest.raises(ValueError, match="fitted.json in .* is damaged"):
            Model.from_pretrained(tmp_path)


def test_add_labels_learns_its_examples_as_update_does(trained):
    model, tokenizer, train, _ = trained
    texts = [tokenizer.decode(example["input_ids"]).split()[-1] for example in train[:40]]
    examples = [{**tokenizer(text), "label": f"new {index % 4}"} for index, text in enumerate(texts)]
    added, updated = copy.deepcopy(model), copy.deepcopy(model)
    names = [f"new {index}" for index in range(4)]
    added.add_labels(names, examples)
    updated.update(examples, add=names)
    assert_close(added.state_dict(), updated.state_dict())
    assert torch.equal(added.head.tree.rows.weight[:30], model.head.tree.rows.weight)


@pytest.mark.filterwarnings("ignore")
def test_a_backbone_in_dynamic_int8_can_be_calibrated_again():
    model, examples = helpers.tiny_model(num_labels=5).eval(), helpers.rows(5, 200)
    for index, example in enumerate(examples):  # A promise needs different inputs.
        example["input_ids"].insert(-1, 60 + index % 20)
    model.place_labels(examples, progress=False)
    model.calibrate(examples)
    torch.ao.quantization.quantize_dynamic(model.backbone, {torch.nn.Linear}, inplace=True)
    assert model.calibration is None
    model.calibrate(examples)
    assert model.decide({"input_ids": torch.tensor([examples[0]["input_ids"]])}, 0.9) == [
        f"LABEL_{examples[0]['labels']}"
    ]


@pytest.mark.parametrize("kind", helpers.KINDS)
def test_a_head_is_trained_once_any_weight_changes_and_not_by_a_cast(kind):
    head = mr.MixedRadixClassificationHead(16, 60, kind=kind)
    assert not copy.deepcopy(head).half().is_trained
    assert not copy.deepcopy(head).bfloat16().float().is_trained
    max(head.parameters(), key=torch.numel).data[0, 0] += 1e-2
    assert head.is_trained


@pytest.mark.parametrize("step", ["train", "update", "compress"])
def test_the_backbone_reads_the_held_out_examples_once(step, tmp_path):
    names = [f"c{index}" for index in range(2100)]
    model = helpers.tiny_model(label_names=names, label_texts=[helpers.text_of(i, 0) for i in range(2100)], ngrams=True)
    marker = helpers.WORDS.index("w88")
    held_out = [row | {"input_ids": [*row["input_ids"], marker]} for row in helpers.rows(2100, 50, seed=1)]
    seen = []

    def count(module, args, kwargs):
        seen.append(int((kwargs["input_ids"] == marker).sum()))

    model.backbone.register_forward_pre_hook(count, with_kwargs=True)
    helpers.trainer(model, tmp_path, helpers.rows(2100, 64), held_out, max_steps=2).train()
    if step == "update":
        seen.clear()
        model.update(helpers.rows(2100, 8, seed=2), held_out=held_out)
    elif step == "compress":
        seen.clear()
        model.compress(held_out, bits=4)
    assert sum(seen) == 50
    fitted = model.fitted
    assert (fitted.calibration.rows, model.head.index_state) == (50, "fresh")
    assert None not in (fitted.search, fitted.blend, fitted.metrics.get("accuracy"))
