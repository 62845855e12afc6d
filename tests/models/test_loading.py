import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from hf_mixradix import MixedRadixForSequenceClassification as Model
from hf_mixradix import MixedRadixForTokenClassification, from_flat
from tests.helpers import KINDS, batch, bert_config, rows, run_python, save_backbone, tiny_model

NAMES = [f"name {index}" for index in range(60)]


@pytest.fixture
def saved(tmp_path):
    model = tiny_model(label_names=NAMES, radices=[6, 10])
    model.place_labels(rows(60, 200), progress=False)
    model.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["backbone_config"] |= changes.pop("backbone", {})
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("stock_class", [tf.BertModel, tf.BertForMaskedLM, tf.BertForSequenceClassification])
def test_a_plain_checkpoint_gives_its_own_weights(tmp_path, stock_class):
    stock = stock_class(bert_config())
    stock.save_pretrained(tmp_path)
    model = Model.from_pretrained(tmp_path, num_labels=50, dtype=torch.bfloat16, attn_implementation="eager")
    assert not any(module.training for module in model.modules())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.backbone.config._attn_implementation == "eager"
    assert_close(model.backbone.encoder.state_dict(), stock.base_model.encoder.bfloat16().state_dict())


def test_a_backbone_is_never_left_random(tmp_path):
    save_backbone(tmp_path)
    edit_weights(tmp_path, lambda weights: weights.pop("pooler.dense.weight"))
    Model.from_pretrained(tmp_path, num_labels=5)
    with pytest.raises(ValueError, match="pooler.dense.weight, which would be left random"):
        Model.from_pretrained(tmp_path, num_labels=5, pooling="pooler")
    edit_weights(tmp_path, lambda weights: weights.pop("encoder.layer.0.output.dense.bias"))
    with pytest.raises(ValueError, match="left random"):
        Model.from_pretrained(tmp_path, num_labels=5)


def test_a_live_backbone_keeps_its_weights_even_swapped_in_ones():
    backbone = tf.BertModel(bert_config())
    backbone.encoder.layer[0].output.dense = torch.nn.Linear(32, 32)
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    assert_close(Model.from_backbone(backbone, num_labels=5).backbone.state_dict(), before, atol=0, rtol=0)


def test_saved_models_predict_identically_in_a_new_process(tmp_path):
    expected = {}
    for kind, count in [*((kind, 60) for kind in KINDS), ("tree", 8000)]:
        model = tiny_model(label_names=[f"n{index}" for index in range(count)], kind=kind).eval()
        model.place_labels(rows(count, 300), progress=False)
        model.save_pretrained(tmp_path / f"{kind}{count}")
        expected[f"{kind}{count}"] = (model(**batch()).logits.detach(), model(**batch(), top_k=3).top_labels, "n7")
    torch.save(dict(batch()), tmp_path / "batch.pt")
    script = f"""
import sys, torch, hf_mixradix
assert not sys.modules.keys() & {{"datasets", "matplotlib", "onnx"}}
from transformers import AutoModelForSequenceClassification
torch.set_num_threads({torch.get_num_threads()})
batch, found = torch.load("batch.pt"), {{}}
for name in {list(expected)}:
    model = AutoModelForSequenceClassification.from_pretrained(name)
    found[name] = (model(**batch).logits.detach(), model(**batch, top_k=3).top_labels, model.config.id2label[7])
torch.save(found, "found.pt")
"""
    run_python("-c", script, cwd=tmp_path)
    for name, (logits, top, label) in torch.load(tmp_path / "found.pt").items():
        assert_close((logits, top), expected[name][:2], atol=0, rtol=0)
        assert label == expected[name][2]


@pytest.mark.parametrize("change", ["taxonomy", "quantize", "beam"])
def test_what_was_set_on_the_head_is_saved(tmp_path, change):
    taxonomy = [[label % 90, label % 7] for label in range(4000)]
    model = tiny_model(num_labels=4000, placement=taxonomy if change == "taxonomy" else None).eval()
    model.place_labels(rows(4000, 300), progress=False)
    if change == "quantize":
        model.classifier.quantize()
    model.classifier.beam_width = 3 if change == "beam" else None
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path)
    assert (tmp_path / "config.json").stat().st_size < 4000
    assert loaded.classifier.beam_width == model.classifier.beam_width
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close(loaded(**batch(), top_k=2).top_log_probs, model(**batch(), top_k=2).top_log_probs)
    assert Model.from_pretrained(tmp_path, beam_width=9).classifier.beam_width == 9


@pytest.mark.parametrize("loader", [Model, tf.AutoModelForSequenceClassification])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radices": [10, 6]}, r"radices is \[10, 6\], but the checkpoint has \[6, 10\]"),
        ({"num_labels": 59}, "num_labels is 59"),
        ({"kind": "chained"}, "kind is 'chained'"),
        ({"label_names": NAMES[::-1]}, "gives 'name 59' the id 0"),
    ],
)
def test_options_that_differ_from_the_checkpoint_are_refused(saved, loader, options, message):
    with pytest.raises(ValueError, match=message):
        loader.from_pretrained(saved, **options)


def test_the_same_options_renaming_and_a_new_head_are_allowed(saved):
    original = Model.from_pretrained(saved, label_names=NAMES, num_labels=60, radices=(6, 10))
    renamed = Model.from_pretrained(saved, label_names=[name.upper() for name in NAMES])
    assert renamed.config.id2label[3] == "NAME 3"
    assert_close(renamed(**batch()).logits, original(**batch()).logits)
    renamed.save_pretrained(saved.parent / "renamed")
    assert Model.from_pretrained(saved.parent / "renamed").config.id2label[3] == "NAME 3"
    fresh = Model.from_pretrained(saved, label_names=["x", "y", "z"], ignore_mismatched_sizes=True)
    assert (fresh.config.id2label[2], fresh.classifier.is_trained) == ("z", False)
    assert_close(fresh.backbone.state_dict(), original.backbone.state_dict())
    chained = Model.from_pretrained(saved, kind="chained", ignore_mismatched_sizes=True)
    assert (chained.classifier.kind, chained.config.label_names) == ("chained", NAMES)
    with pytest.raises(ValueError, match="cannot be loaded as"):
        MixedRadixForTokenClassification.from_pretrained(saved)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


def swap_in_other_weights(folder):
    tiny_model(label_names=NAMES[::-1], radices=[6, 10]).save_pretrained(folder / "other")
    shutil.copy(folder / "other" / "model.safetensors", folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_weights(f, lambda w: w.pop("classifier.scorer.layout.codes")), "lacks its placement table"),
        (lambda f: edit_weights(f, lambda w: w["classifier.scorer.layout.codes"].zero_()), "placement table.*damaged"),
        (lambda f: edit_weights(f, lambda w: w.pop("backbone.embeddings.LayerNorm.bias")), "lacks a weight"),
        (lambda f: truncate(f / "model.safetensors"), "model.safetensors is missing, truncated"),
        (lambda f: truncate(f / "label_names.json"), "label_names.json.*damaged"),
        (lambda f: (f / "label_names.json").unlink(), "label_names.json is missing"),
        (lambda f: (f / "label_names.json").write_text(json.dumps(NAMES[::-1])), "label_names.json.*not the one"),
        (swap_in_other_weights, "other label names"),
        (lambda f: edit_config(f, radices=[10, 6]), "does not match config.json"),
        (lambda f: edit_config(f, format_version=99), "format 99"),
        (lambda f: edit_config(f, num_classes=10**15, radices=None), "past the limit"),
        (lambda f: edit_config(f, backbone={"num_hidden_layers": 10**9}), "past the limit"),
        (lambda f: edit_config(f, backbone={"vocab_size": 10**11}), "does not match config.json"),
    ],
)
def test_damaged_checkpoints_are_named_and_refused(saved, damage, message):
    damage(saved)
    with pytest.raises(ValueError, match=message):
        tf.AutoModelForSequenceClassification.from_pretrained(saved)


def test_edited_radices_of_equal_sum_are_refused(tmp_path):
    tiny_model(num_labels=60, kind="independent", label_order="linear", radices=[6, 10]).save_pretrained(tmp_path)
    edit_config(tmp_path, radices=[10, 6])
    with pytest.raises(ValueError, match=r"radices \(6, 10\)"):
        Model.from_pretrained(tmp_path)


def test_a_trained_classifier_keeps_its_labels_and_scores(tmp_path):
    stock = tf.BertForSequenceClassification(bert_config(id2label={0: "a", 1: "b", 2: "c"}, initializer_range=0.2))
    stock.eval().save_pretrained(tmp_path)
    model = Model.from_pretrained(tmp_path)
    assert model.config.label_names == ["a", "b", "c"]
    assert_close(model(**batch()).logits, stock(**batch()).logits.log_softmax(-1))
    assert not Model.from_pretrained(tmp_path, num_labels=3).classifier.is_trained
    with pytest.raises(ValueError, match="labels are unknown"):
        MixedRadixForTokenClassification.from_pretrained(tmp_path)
    edit_weights(tmp_path, lambda weights: weights.pop("classifier.weight"))
    with pytest.raises(ValueError, match="classifier.weight, which would be left random"):
        Model.from_pretrained(tmp_path)


def test_id2label_may_repeat_a_name_which_then_needs_its_id(tmp_path):
    id2label = {0: "crane", 1: "crane", 2: "heron"}
    labels = {"id2label": id2label, "label2id": {"crane": 1, "heron": 2}}
    Model.from_pretrained(save_backbone(tmp_path / "plain"), **labels).save_pretrained(tmp_path / "saved")
    stock = tf.BertForSequenceClassification(bert_config(**labels))
    for model in (
        tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved", **labels),
        Model.from_pretrained(tmp_path / "saved", kind="chained", ignore_mismatched_sizes=True),
        from_flat(stock, rows(3, 8), progress=False),
    ):
        assert (model.config.id2label, dict(model.config.label2id)) == tuple(labels.values())
    assert model(**batch(2), labels=["heron", 0]).loss > 0
    with pytest.raises(ValueError, match="several labels named 'crane'"):
        model(**batch(1), labels=["crane"])
    model.add_labels(["stork"], [{**rows(3, 1)[0], "labels": "stork"}])
    assert model.config.label_names == ["crane", "crane", "heron", "stork"]


def test_a_new_head_has_the_options_given_even_if_the_old_one_had_them(tmp_path):
    old = tiny_model(label_names=["a", "b", "c"], kind="chained", rank=8, pooling="max")
    old.save_pretrained(tmp_path)
    options = {"label_names": ["x", "y"], "kind": "chained"}
    for new in (old.with_new_head(**options), Model.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **options)):
        assert (new.head.kind, new.config.label_names, new.config.pooling) == ("chained", ["x", "y"], "max")
        assert new.config.rank != 8
        assert_close(new.backbone.state_dict(), old.backbone.state_dict())
    assert (old.with_new_head().head.kind, old.with_new_head().config.label_names) == ("tree", ["a", "b", "c"])
