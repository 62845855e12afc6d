import itertools

import datasets
import pytest
import torch
import transformers as tf
from torch.testing import assert_close
from torch.utils.data import DataLoader

import hf_mixradix as mr
from hf_mixradix.fitting.dataset_encoder import DatasetEncoder
from hf_mixradix.fitting.sampling import MAX_PER_LABEL, labelled_sample
from tests.helpers import batch, rows, text_of, tiny_model, tokenizer

NAMES = [f"name {index}" for index in range(30)]


def test_logits_are_exact_unless_top_k_is_given_or_the_model_trains():
    model, labels = tiny_model(label_names=NAMES), torch.arange(4)
    assert model(**batch(), labels=labels).logits is None
    output, best = model.eval()(**batch(), labels=labels), model(**batch(), top_k=3)
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits, labels))
    assert best.logits is None
    assert_close((best.top_log_probs, best.top_labels), tuple(output.logits.topk(3)))
    assert_close(model(**batch(), labels=NAMES[:4]).loss, output.loss)
    assert_close(model(**batch(), labels=labels, return_dict=False)[:2], (output.loss, output.logits))
    with pytest.raises(ValueError, match="'other' is not one of"):
        model(**batch(), labels=["other"] * 4)


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [("mean", lambda s: s.mean(0)), ("cls", lambda s: s[0]), ("last", lambda s: s[-1]), ("max", lambda s: s.amax(0))],
)
def test_pooling_leaves_out_padding(pooling, expected):
    model, inputs = tiny_model(num_labels=5, pooling=pooling).eval(), batch()
    assert not inputs["attention_mask"][0].all()
    states = model.backbone(inputs["input_ids"][:1, :5]).last_hidden_state[0]
    assert_close(model.encode(inputs)[0][0], expected(states))


def test_a_head_can_predict_at_every_position_of_embedded_inputs():
    model = tiny_model(label_shape=(4, 5), pooling="none")
    inputs, labels = torch.randn(2, 6, 32), torch.randint(4, (2, 6, 2))
    assert model(inputs_embeds=inputs, labels=labels).loss > 0
    assert model(inputs_embeds=inputs, top_k=2).top_labels.shape == (2, 6, 2)


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        iter,
        datasets.Dataset.from_list,
        lambda data: datasets.Dataset.from_list(data).with_format("torch"),
        lambda data: datasets.Dataset.from_list(data).to_iterable_dataset(),
        lambda data: datasets.Dataset.from_list([{**row, "labels": NAMES[row["labels"]], "text": "x"} for row in data]),
        lambda data: DataLoader(data, 16, collate_fn=tf.DataCollatorWithPadding(tokenizer())),
    ],
)
def test_place_labels_takes_any_kind_of_data_set(wrap):
    model, data = tiny_model(label_names=NAMES), rows(30, 300)
    model.place_labels(wrap(data), progress=False)
    assert model.training
    inputs = tf.DataCollatorWithPadding(tokenizer())(rows(30, 100, seed=1))
    labels = inputs.pop("labels")
    assert (model.eval()(**inputs).logits.argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_the_sample_is_bounded_for_each_label_and_misses_no_rare_one(wrap):
    data = [*rows(2, 500), {"input_ids": [2, 9, 3], "labels": 29}]
    _, labels, counts = labelled_sample(DatasetEncoder(tiny_model(num_labels=30), progress=False), wrap(data))
    assert labels.bincount()[[0, 1, 29]].tolist() == [MAX_PER_LABEL, MAX_PER_LABEL, 1]
    assert counts[:-1].sum() == counts[-1] == 501


@pytest.mark.parametrize("wrap", [list, iter, lambda data: DataLoader(data, 64)], ids=["list", "stream", "loader"])
def test_rare_labels_are_found_far_into_sorted_data(monkeypatch, wrap):
    monkeypatch.setattr("hf_mixradix.fitting.sampling.MIN_READ", 100)
    monkeypatch.setattr("hf_mixradix.fitting.sampling.PATIENCE", 100)
    ids = [0] * 3000 + [1] * 2000 + [2, 3, 3]
    data = [{"features": torch.full([32], float(label)), "labels": label} for label in ids]
    features, labels, counts = labelled_sample(DatasetEncoder(tiny_model(num_labels=5), progress=False), wrap(data))
    assert labels.bincount().tolist() == [MAX_PER_LABEL, MAX_PER_LABEL, 1, 2]
    assert features[:, 0].tolist() == labels.tolist()
    assert counts.tolist() == [3000, 2000, 1, 2, 0, 5003]


def test_a_rare_token_label_is_found_and_an_endless_stream_is_left(monkeypatch):
    monkeypatch.setattr("hf_mixradix.fitting.sampling.MIN_READ", 100)
    monkeypatch.setattr("hf_mixradix.fitting.sampling.PATIENCE", 2000)
    common, rare = ({"input_ids": [2, 7, 8, 3], "labels": [-100, 0, label, -100]} for label in (1, 2))
    model = tiny_model(mr.MixedRadixForTokenClassification, num_labels=4)
    labels = labelled_sample(DatasetEncoder(model, progress=False), itertools.cycle([common] * 400 + [rare]))[1]
    assert labels.bincount().tolist() == [MAX_PER_LABEL, MAX_PER_LABEL, 1]


def test_too_many_rows_to_precompute_are_refused_before_any_is_read():
    with pytest.raises(ValueError, match="33,554,432 rows or more"):
        tiny_model(num_labels=5).precompute_features(range(10**8))


def test_class_label_ids_must_mean_the_models_names():
    data = datasets.Dataset.from_list(rows(30, 10)).cast_column("labels", datasets.ClassLabel(names=NAMES[::-1]))
    with pytest.raises(ValueError, match="the data set gives 'name 29' the id 0"):
        tiny_model(label_names=NAMES).place_labels(data)


@pytest.mark.parametrize(("count", "grows"), [(30, True), (2040, True), (3001, True)])
def test_added_labels_leave_the_old_ones_as_they_were(tmp_path, count, grows):
    model = tiny_model(label_names=[f"n{index}" for index in range(count)]).eval()
    encoded = tokenizer()([text_of(label, 0) for label in range(count + 20)])["input_ids"]
    model.place_labels([{"input_ids": encoded[label], "labels": label} for label in range(count)], progress=False)
    before, old = model(**batch()).logits, model.classifier
    names = [f"new {index}" for index in range(20)]
    with pytest.raises(ValueError, match="'new 1' has no example"):
        model.add_labels(names, [{"input_ids": encoded[count], "labels": "new 0"}])
    with pytest.raises(ValueError, match="already has a label named 'n3'"):
        model.add_labels(["n3"])
    assert model.config.num_labels == count

    model.add_labels(
        names, [{"input_ids": ids, "labels": name} for ids, name in zip(encoded[count:], names, strict=True)]
    )
    assert_close(model(**batch()).logits[:, :count].log_softmax(1), before, atol=1e-4, rtol=1e-4)
    assert torch.equal(model.classifier.digits(torch.arange(count))[:, 1:], old.digits(torch.arange(count))[:, 1:])
    assert (model.classifier.radices[0] > old.radices[0]) == grows
    model.save_pretrained(tmp_path)
    loaded = mr.MixedRadixForSequenceClassification.from_pretrained(tmp_path, beam_width=8)
    found = loaded(torch.tensor(encoded[count:]), top_k=1).top_labels[:, 0]
    assert sum(loaded.config.id2label[label] == name for label, name in zip(found.tolist(), names, strict=True)) >= 18


def test_a_label_can_be_added_from_its_name():
    model = tiny_model(label_names=NAMES[:29]).eval()
    model.place_labels(rows(29, 300), progress=False)
    radices, model.processing_class = model.classifier.radices, tokenizer()
    model.add_labels(["w70 w71 w72"])
    assert model.classifier.radices == radices  # It takes the one spare code.
    assert model(**tokenizer()("w70 w71 w72", return_tensors="pt")).logits.argmax() == 29


def test_a_mask_rules_labels_out():
    model, allowed = tiny_model(num_labels=30).eval(), torch.rand(4, 30) < 0.5
    expected = model(**batch()).logits.masked_fill(~allowed, -torch.inf).log_softmax(1)
    best = model(**batch(), top_k=3, mask=allowed)
    assert_close(model(**batch(), mask=allowed).logits, expected)
    assert_close((best.top_log_probs, best.top_labels), tuple(expected.topk(3)))
    with pytest.raises(ValueError, match="mask is for prediction"):
        model(**batch(), labels=torch.arange(4), mask=allowed)


@pytest.mark.parametrize("task", ["tokens", "language model"])
@pytest.mark.parametrize("shape", [(2,), (2, 5)])
def test_each_label_has_its_own_loss_and_weight(task, shape):
    ids, weights, shift = torch.randint(5, 30, (2, 5)), torch.rand(shape), int(task == "language model")
    if shift:
        config = tf.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        model = mr.MixedRadixForCausalLM.from_backbone(tf.GPT2LMHeadModel(config))
    else:
        model = tiny_model(mr.MixedRadixForTokenClassification, num_labels=30)
    output = model.eval()(ids, labels=ids, sample_weights=weights, reduction="none")
    losses = -output.logits[:, : 5 - shift].gather(2, ids[:, shift:, None]).squeeze(2)
    assert_close(output.loss[:, : 5 - shift], losses * weights.view(2, -1).expand(2, 5)[:, shift:])
