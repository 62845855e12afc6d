import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.heads.label_sets import checked_sets, multi_hot
from hf_mixradix.heads.tree import objective
from tests.helpers import (
    arguments,
    batch,
    bert_config,
    gradients,
    random_head,
    tiny_model,
    tokenizer,
    trainer,
    tree_state,
)
from tests.helpers import rows as token_rows

MULTI = {"problem_type": "multi_label_classification"}
NAMES = [f"w{index}" for index in range(12)]


def as_sets(padded):
    return [set(row) - {-100} for row in padded.tolist()]


def tagged(count, seed=0):
    """Rows whose labels are the words in them, from none to three."""
    random = np.random.default_rng(seed)
    words = [[NAMES[i] for i in random.choice(12, index % 4, replace=False)] for index in range(count)]
    return [{**tokenizer()(" ".join([*row, "w89"])), "labels": row} for row in words]


def multi_head(count, **options):
    head = random_head(count, **MULTI, **options)
    head.tree.odds.weight.data = torch.tensor([0.2, -0.6, -0.3])
    return head


HOT = [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize(
    "labels",
    [
        [[0, 2], [], [1]],
        [[2, 0, 2], [], 1],
        torch.tensor([[0, 2, -100, -100, -100], [-100] * 5, [-100, 1, 1, -100, -100]]),
        HOT,
        np.array(HOT, np.float32),
        *(torch.tensor(HOT, dtype=dtype) for dtype in (torch.long, torch.bool, torch.float16)),
    ],
)
def test_every_spelling_of_sets_is_read_alike(labels):
    sets = checked_sets(labels, [3], 4)
    assert as_sets(sets) == as_sets(checked_sets(sets, [3], 4)) == [{0, 2}, set(), {1}]
    assert multi_hot(sets, 4).tolist() == HOT


@pytest.mark.parametrize(
    ("labels", "count", "message"),
    [
        ([[0, 1]], 2, "could be ids or multi-hot"),
        (torch.tensor([[1, 0]]), 2, "could be ids or multi-hot"),
        ([[0, 1, 0]], 5, "one for each of the 5"),
        (torch.tensor([[2.0, 3.0]]), 5, "one for each of the 5"),
        ([[0.5, 0.0, 1.0]], 3, "soft labels"),
        ([[1, 7]], 5, "holds 7"),
        ([["a"]], 5, "label_names"),
        ([[1], [2]], 5, "shape"),
    ],
)
def test_sets_that_could_be_misread_are_refused(labels, count, message):
    with pytest.raises(ValueError, match=message):
        checked_sets(labels, [1], count)


@pytest.mark.parametrize(("names", "row"), [("ab", "ab"), ("abc", "aab")])
def test_names_are_never_read_as_a_multi_hot_row(names, row):
    model = tiny_model(label_names=list(names), **MULTI)
    assert as_sets(model.checked_labels([list(row)], [1])) == [{0, 1}]


@pytest.mark.parametrize("options", [{"kind": "chained"}, {"kind": "independent"}, {"label_smoothing": 0.1}])
def test_what_needs_one_label_refuses_several(options):
    with pytest.raises(ValueError, match="multi-label"):
        mr.MixedRadixClassificationHead(8, 30, **MULTI, **options)
    with pytest.raises(ValueError, match="each position"):
        tiny_model(mr.MixedRadixForTokenClassification, num_labels=5, **MULTI)


def test_the_loss_and_the_scores_are_those_of_brute_force():
    head, features, sets = multi_head(50), torch.randn(3, 16), [[3, 7, 0], [], [49]]
    head.class_weights = weights = torch.rand(50)
    raw = tree_state(head.tree, features) @ head.tree.rows.weight.T + head.tree.rows.bias
    slope, share, shift = head.tree.odds.weight
    odds = slope.exp() * raw.log_softmax(1) + (1 + share) * raw.logsumexp(1, keepdim=True) + 10 * shift
    hot = multi_hot(checked_sets(sets, [3], 50), 50)
    loss = objective.BINARY_WEIGHT * F.binary_cross_entropy_with_logits(odds, hot, pos_weight=weights, reduction="sum")
    for row, label in hot.nonzero():
        loss = loss - weights[label] * torch.cat([raw[row, label, None], raw[row, hot[row] == 0]]).log_softmax(0)[0]
    output = head(features, sets, logits=True, top_k=4)
    assert_close(output.logits, odds, atol=1e-4, rtol=1e-4)
    assert_close(gradients(head, output.loss), gradients(head, loss / 3), atol=1e-4, rtol=1e-3)
    assert_close((output.top_log_probs, output.top_labels), tuple(F.logsigmoid(odds).topk(4)), atol=1e-4, rtol=1e-4)
    allowed = torch.arange(50) % 2 == 0
    masked = head.topk(features, 3, mask=allowed)
    assert_close(masked.log_probs, F.logsigmoid(odds[:, allowed]).topk(3).values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("radices", [None, [8, 8, 70]])
def test_a_beam_that_holds_every_label_gives_the_exact_loss(radices, monkeypatch):
    monkeypatch.setattr(objective, "TRAINING_BEAM", 1000)
    head, features = multi_head(4000, radices=radices), torch.randn(4, 16)
    sets = [[0, 7, 14, 3999], [], [1, 2], list(range(0, 400, 3))]
    sampled, exact = (head.train(mode)(features, sets).label_losses[:, 0] for mode in (True, False))
    assert_close(sampled, exact, rtol=1e-4, atol=1e-4)


def test_a_search_and_an_export_give_each_labels_own_probability():
    head, features = multi_head(6000).eval(), torch.randn(8, 16)
    found, graph = head.topk(features, 3), mr.export_program(head, {"features": features}, 3).module()
    assert not found.exact
    for log_probs, labels in (found, graph(features=features)):
        assert_close(log_probs, head.log_probs(features).gather(1, labels), atol=0.2, rtol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("tagger"), tiny_model(label_names=NAMES, **MULTI)
    options = {"per_device_train_batch_size": 32, "max_steps": 200, "learning_rate": 5e-3}
    training = trainer(model, folder, datasets.Dataset.from_list(tagged(640)), tagged(64, seed=1), **options)
    training.train()
    return training


def test_a_trained_model_picks_each_rows_set_with_one_threshold(trained):
    metrics, output = trained.evaluate(), trained.predict(trained.eval_dataset)
    assert min(metrics[f"eval_{name}"] for name in ("precision_at_1", "psp_at_5", "micro_f1")) > 0.9
    hot = multi_hot(torch.from_numpy(output.label_ids), 12).numpy()
    assert ((output.predictions > 0) == hot).all(1).mean() > 0.85
    assert torch.from_numpy(output.predictions).sigmoid().sum() == pytest.approx(hot.sum(), rel=0.1)
    assert trained.model.head.label_counts[-1] == 480


def test_a_saved_model_gives_the_same_probabilities_in_both_pipelines(trained):
    trained.save_model()
    folder = trained.args.output_dir
    expected = trained.model.eval()(**tokenizer()("w3 w5 w89", return_tensors="pt")).logits[0].sigmoid().topk(3)
    for make in (mr.pipeline, tf.pipeline):
        found = make("text-classification", folder)("w3 w5 w89", top_k=3)
        assert {entry["label"] for entry in found[:2]} == {"w3", "w5"}
        assert [entry["score"] for entry in found] == pytest.approx(expected.values.tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="problem_type"):
        type(trained.model).from_pretrained(folder, problem_type="single_label_classification")


def test_names_multi_hot_rows_accumulation_and_resuming_all_train_alike(tmp_path):
    names = [*NAMES, *map(str, range(100, 2200))]

    def weights(data, size=8, resume=None, collator=None):
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size, "max_steps": 4}
        options |= {"train_sampling_strategy": "sequential", "save_strategy": "steps", "save_steps": 2}
        training = trainer(tiny_model(label_names=names, **MULTI), tmp_path, data, adam_epsilon=1e-3, **options)
        training.data_collator = collator or training.data_collator
        training.train(resume)
        return list(training.model.parameters())

    def own_collator(rows):
        hot = [[float(name in row["labels"]) for name in names] for row in rows]
        return tf.DataCollatorWithPadding(tokenizer())([{**r, "labels": h} for r, h in zip(rows, hot, strict=True)])

    expected = weights(named := tagged(32))
    assert_close(weights(named, resume=str(tmp_path / "checkpoint-2")), expected, atol=0, rtol=0)
    hot = [{**row, "labels": [int(name in row["labels"]) for name in names]} for row in named]
    for found in (weights(hot), weights(named, size=2), weights(named, collator=own_collator)):
        assert_close(found, expected, atol=2e-4, rtol=1e-3)


def test_images_take_several_labels(tmp_path):
    config = tf.ViTConfig(image_size=8, patch_size=4, **{n: getattr(bert_config(), n) for n in SIZES})
    model = mr.MixedRadixForImageClassification.from_backbone(tf.ViTModel(config), num_labels=5, **MULTI)
    data = [{"pixel_values": torch.randn(3, 8, 8), "label": [3, index % 2][: 1 + index % 2]} for index in range(8)]
    training = trainer(model, tmp_path, data, data, max_steps=20)
    training.data_collator = tf.default_data_collator
    training.train()
    assert training.evaluate()["eval_precision_at_1"] == 1


SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


def test_a_converted_model_keeps_its_logits_and_its_loss():
    flat = tf.BertForSequenceClassification(bert_config(num_labels=7, initializer_range=0.2, **MULTI)).eval()
    model, hot = mr.from_flat(flat, tagged(8), progress=False), (torch.rand(4, 7) < 0.3).float()
    ours, stock = model(**batch(), labels=hot), flat(**batch(), labels=hot)
    assert_close((ours.logits, ours.loss / 7), (stock.logits, stock.loss))
    assert_close(model(**batch(), top_k=2).top_log_probs, F.logsigmoid(stock.logits).topk(2).values)
    assert_close(mr.to_flat(model)(**batch(), labels=hot).loss, stock.loss)


@pytest.mark.parametrize("given", [list, torch.tensor])
@pytest.mark.parametrize("stray", [-100, 2])
def test_a_multi_hot_row_with_another_value_is_refused(given, stray):
    head = mr.MixedRadixClassificationHead(4, 6, problem_type="multi_label_classification")
    with pytest.raises(ValueError, match="looks multi-hot"):
        head(torch.randn(2, 4), given([[0, 0, 1, 0, 1, stray], [0, 0, 0, 1, 0, 0]]))


def test_the_stock_trainers_loss_is_a_mean_over_rows(tmp_path):
    model = tiny_model(num_labels=6, problem_type="multi_label_classification").eval()
    inputs = {**batch(4), "labels": (torch.arange(24).view(4, 6) % 5 == 0).float()}
    rows = [{name: values[row] for name, values in inputs.items()} for row in range(4)]
    loss = tf.Trainer(model, arguments(tmp_path)).evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(model(**inputs).loss.item(), rel=1e-4)


def test_a_converted_model_gives_its_calibration_back():
    flat = tf.BertForSequenceClassification(bert_config(num_labels=6, problem_type="multi_label_classification"))
    model, inputs = mr.from_flat(flat.eval(), token_rows(6, 50)), batch()
    model.calibrate([{**row, "labels": [row["labels"]]} for row in token_rows(6, 50)])
    assert not torch.allclose(model(**inputs).logits, flat(**inputs).logits, atol=0.1)
    assert_close(mr.to_flat(model)(**inputs).logits, model(**inputs).logits, atol=1e-5, rtol=1e-4)


def test_a_removed_label_comes_back_by_neither_a_mask_nor_a_new_head():
    model = tiny_model(num_labels=6).eval()
    model.remove_labels([2])
    for top_k in (None, 1):
        with pytest.raises(ValueError, match="mask allows no label"):
            model(**batch(), top_k=top_k, mask=torch.arange(6) == 2)
    (other := model.with_new_head(rank=8)).place_labels(token_rows(2, 9), progress=False)
    assert other.removed_ids.tolist() == [2]
