import copy
import json

import numpy as np
import pytest
from transformers import AutoConfig

from hf_mixradix import MixedRadixConfig, MixedRadixForSequenceClassification
from tests.helpers import bert_config


def test_config_json_stays_small_and_names_have_their_own_file(tmp_path):
    names = [f"étiquette {index}" for index in range(200_000)]
    config = MixedRadixConfig(backbone_config=bert_config(num_labels=3000), label_names=names)
    config.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").stat().st_size < 4000
    loaded = AutoConfig.from_pretrained(tmp_path)
    assert loaded.num_labels == 200_000
    assert loaded.id2label[np.int64(199_999)] == "étiquette 199999"
    assert loaded.label2id["étiquette 5"] == 5
    assert copy.deepcopy(loaded).names is loaded.names


def test_unnamed_labels_are_never_listed():
    config = MixedRadixConfig(backbone_config=bert_config(), num_labels=10**12, kind="chained")
    assert config.id2label[10**12 - 1] == "LABEL_999999999999"
    assert config.label2id["LABEL_7"] == 7
    assert "LABEL_07" not in config.label2id
    assert len(json.dumps(config.to_dict())) < 4000


@pytest.mark.parametrize(
    "labels",
    [{"label_names": ["a", "b"]}, {"id2label": {"1": "b", "0": "a"}}, {"label2id": {"b": 1, "a": 0}, "num_labels": 2}],
)
def test_each_way_of_naming_labels_builds_the_same_model(labels):
    model = MixedRadixForSequenceClassification(MixedRadixConfig(backbone_config=bert_config(), **labels))
    assert model.config.id2label == {0: "a", 1: "b"}
    assert model.classifier.num_labels == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_names": ["a", "a"]}, "'a' more than once"),
        ({"label_names": [2, 0, 1]}, "the number 2 the id 0"),
        ({"label_names": np.array([1.0, 2.0, 3.0])}, "the number 1.0 the id 0"),
        ({"label_names": {"a", "b"}}, "list of names"),
        ({"label_names": ["a", "b"], "num_labels": 3}, "2 label names"),
        ({"id2label": {0: "a", 2: "b"}}, "no id 1"),
        ({"num_labels": 360, "radices": [18, 19]}, "too small"),
        ({"num_labels": 5, "pooling": "median"}, "pooling"),
        ({"num_labels": 5, "problem_type": "regression"}, "problem_type"),
        ({"num_labels": 5, "format_version": 99}, "upgrade hf_mixradix"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        MixedRadixConfig(backbone_config=bert_config(), **options)


@pytest.mark.parametrize("names", [None, ["a", "b"], [0, 1], [1001, 7]])
def test_id2label_is_a_dict_that_only_a_copy_can_change(names):
    config = MixedRadixConfig(backbone_config=bert_config(), label_names=names, num_labels=2)
    first, second = map(str, names or ["LABEL_0", "LABEL_1"])
    assert json.loads(json.dumps([config.id2label, config.label2id])) == [
        {"0": first, "1": second},
        {first: 0, second: 1},
    ]
    with pytest.raises(TypeError, match="assign config.label_names"):
        config.id2label[0] = "other"
    copy.deepcopy(config.id2label)[0] = "other"
    again = MixedRadixConfig(backbone_config=bert_config(), id2label=config.id2label, label2id=config.label2id)
    assert again.label_names == config.label_names
