import pickle

import datasets
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.fitting.collator import LabelCollator, padding_collator
from tests.helpers import arguments, rows, text_of, tiny_model, tokenizer, trainer

NAMES = ["cook", "nurse", "pilot"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "label", "message"),
    [
        ({"num_labels": 3}, 3, "labels holds 3, but this head has 3 labels"),
        ({"num_labels": 3}, -1, "labels holds -1"),
        ({"num_labels": 3, "pooling": "none"}, [-100, 3], "labels holds 3"),
        ({"label_shape": [3, 5]}, [3, 0], "labels holds 3 for component 0"),
    ],
)
def test_a_wrong_id_never_leaves_the_loader(tmp_path, options, label, message, stream):
    data = [{"input_ids": [2, 3], "labels": label}]
    data = datasets.Dataset.from_list(data).to_iterable_dataset() if stream else data
    training = trainer(tiny_model(**options), tmp_path, data, data, max_steps=1)
    for loader in (training.get_train_dataloader(), training.get_eval_dataloader(), training.get_test_dataloader(data)):
        with pytest.raises(ValueError, match=message):
            next(iter(loader))


def test_a_collator_may_look_names_up_pass_them_on_or_need_ids(tmp_path):
    data, encode = [{"text": text_of(index % 3, 0), "label": NAMES[index % 3]} for index in range(6)], tokenizer()

    def trained(labels_of):
        def collate(part):
            inputs = encode([row["text"] for row in part], return_tensors="pt")
            return {**inputs, "labels": labels_of([row["label"] for row in part])}

        model = tiny_model(label_names=NAMES)
        mr.MixedRadixTrainer(
            model, arguments(tmp_path, max_steps=1, remove_unused_columns=False), collate, data
        ).train()
        return model.state_dict()

    expected = trained(torch.tensor)
    assert_close(trained(list), expected)
    assert_close(trained(lambda names: torch.tensor([NAMES.index(name) for name in names])), expected)
    with pytest.raises(ValueError, match="other ids than the model"):
        trained(lambda names: torch.tensor([int(name == "cook") for name in names]))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_weight_for_each_token_is_padded_with_its_label(tmp_path, side):
    data = [{**row, "labels": row["input_ids"], "sample_weights": row["input_ids"]} for row in rows(9, 3)]
    collator = tf.DataCollatorForTokenClassification(tokenizer(), pad_to_multiple_of=8)
    collator.tokenizer.padding_side = side
    model = tiny_model(mr.MixedRadixForTokenClassification, num_labels=100)
    training = mr.MixedRadixTrainer(model, arguments(tmp_path, max_steps=1), collator, data)
    made = next(iter(training.get_train_dataloader()))
    assert_close(made["sample_weights"], made["labels"].clamp_min(0).float())
    training.train()


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("placing", ["once", "never"])
@pytest.mark.parametrize(("weight", "message"), [(None, "a missing value"), (-1.0, "-1.0")])
def test_a_missing_or_negative_weight_is_named(tmp_path, wrap, placing, weight, message):
    data = wrap([{**row, "sample_weights": value} for row, value in zip(rows(3, 2), [1.0, weight], strict=True)])
    with pytest.raises(ValueError, match=f"sample_weights holds {message}"):
        trainer(tiny_model(num_labels=3), tmp_path, data, place_labels=placing).train()


def test_trying_a_collator_on_names_draws_no_random_numbers():
    def collate(part):
        return {"noise": torch.rand(1), "labels": torch.tensor([row["label"] for row in part])}

    model, made = tiny_model(label_names=NAMES), []
    for label in ("nurse", 1):
        torch.manual_seed(0)
        made.append(LabelCollator(collate, model)([{"label": label}]))
    assert_close(*made)


def test_the_default_collator_can_be_sent_to_a_worker():
    collator = padding_collator(tiny_model(label_names=NAMES, problem_type="multi_label_classification"))
    examples = [{"input_ids": [2, 7, 3], "labels": NAMES[1:]}, {"input_ids": [2, 3], "labels": []}]
    made = pickle.loads(pickle.dumps(collator))(examples)
    assert made["input_ids"].tolist() == [[2, 7, 3], [2, 3, 0]]
    assert [set(ids) - {-100} for ids in made["labels"].tolist()] == [{1, 2}, set()]


def test_labels_that_are_already_shifted_are_checked_too():
    collator = LabelCollator(tf.default_data_collator, tiny_model(num_labels=3, pooling="none"))
    with pytest.raises(ValueError, match="labels holds 3"):
        collator([{"labels": [0, 1], "shift_labels": [1, 3]}])
