"""A loaded model does not depend on its files, damaged values are refused, and saved files follow the umask."""

import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix import MixedRadixForSequenceClassification as Model
from hf_mixradix.hub.mapping import unmap
from hf_mixradix.models.loading import dispatch
from hf_mixradix.models.saving import source_processor
from tests.helpers import batch, bert_config, rows, save_backbone, tiny_model, trainer

SAVED = Path(__file__).parent / "saved"
TEXTS = ["head chef", "bus driver", "night nurse", "arc welder"]


def lora():
    return LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)


def save_ngrams(folder, texts):
    backbone, tokenizer = mr.fit_ngrams(texts, hidden_size=16)
    model = Model.from_backbone(backbone, label_names=texts, label_texts=texts).eval()
    model.processing_class = tokenizer
    model.head.place_labels(mr.Predictor(model).features(texts), torch.arange(len(texts)))
    model.save_pretrained(folder)
    return folder


def overwrite_with_zeros(folder):
    for path in folder.rglob("*.*"):
        with open(path, "r+b") as file:  # Not truncated, so that a mapped model fails the test, and not the process.
            file.write(bytes(path.stat().st_size))


def edit(file, name, change):
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    full_name = next(key for key in weights if key.endswith(name))
    change(weights[full_name].view(-1))
    save_file(weights, file, {"format": "pt"})


def put(value, index=1):
    return lambda values: values[index : index + 1].fill_(value)


@pytest.mark.parametrize("source", ["saved", "shards", "backbone", "pickle", "tied", "adapter", "load_adapter"])
def test_overwriting_its_files_leaves_a_loaded_model_as_it_was(tmp_path, source):
    backbone = save_backbone(tmp_path / "backbone")
    folder = tmp_path / "model"
    if source in ("saved", "shards"):
        tiny_model(num_labels=9).save_pretrained(folder, max_shard_size="20KB" if source == "shards" else "1GB")
        model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    elif source == "tied":
        tf.BertLMHeadModel(bert_config(is_decoder=True)).save_pretrained(folder)
        model = mr.MixedRadixForCausalLM.from_pretrained(folder)
        assert model.head.tree.rows.weight is model.get_input_embeddings().weight
    elif source == "pickle":
        bert_config().save_pretrained(folder)
        torch.save(tf.BertModel(bert_config()).state_dict(), folder / "pytorch_model.bin")
        model = Model.from_pretrained(folder, num_labels=9)
    else:
        get_peft_model(Model.from_pretrained(backbone, num_labels=9), lora()).save_pretrained(folder)
        model = Model.from_pretrained(folder if source == "adapter" else backbone, num_labels=9)
        if source == "load_adapter":
            model.load_adapter(str(folder))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    overwrite_with_zeros(tmp_path)
    assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize("change", ["copied over", "deleted"])
def test_names_texts_and_tokenizer_are_those_of_the_time_of_loading(tmp_path, change):
    folder = save_ngrams(tmp_path / "live", TEXTS)
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    if change == "deleted":
        shutil.rmtree(folder)
    else:
        shutil.copytree(save_ngrams(tmp_path / "next", ["0 zoo", "1 quay"]), folder, dirs_exist_ok=True)
    assert [answer["predictions"][0]["label"] for answer in mr.Predictor(model).predict(TEXTS)] == TEXTS
    assert list(model.config.label_texts) == TEXTS
    assert source_processor(model.with_new_head()).get_vocab() == mr.fit_ngrams(TEXTS)[1].get_vocab()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unmapping_does_not_hold_the_weights_twice_and_keeps_views(tmp_path):
    def mapped_kilobytes():
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        return sum(int(status[name].split()[0]) for name in ("RssFile", "RssShmem"))

    save_file({"large": torch.ones(2**23), "other": torch.ones(1)}, tmp_path / "weights")
    weights = load_file(tmp_path / "weights")  # `other` keeps the file mapped.
    view = weights["large"][5::2]
    before = mapped_kilobytes()
    unmap([weights["large"], view])
    assert mapped_kilobytes() - before < 2**14  # Half of the tensor.
    weights["large"][7] = 3
    assert view[:3].tolist() == [1, 3, 1]
    assert weights["large"].sum() == 2**23 + 2


@pytest.mark.skipif(sys.platform == "win32", reason="has no modes")
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_saved_file_follows_the_umask(tmp_path, umask):
    backbone = save_backbone(tmp_path / "backbone")
    adapted = get_peft_model(Model.from_pretrained(backbone, num_labels=9), lora())
    adapted.add_adapter("second", lora())
    out = tmp_path / "out"
    earlier = os.umask(umask)
    try:
        tiny_model(num_labels=9).save_pretrained(out / "shards", max_shard_size="20KB")
        adapted.save_pretrained(out / "adapter")
        trainer(tiny_model(num_labels=9), out / "run", rows(9, 16), max_steps=1, save_strategy="epoch").train()
    finally:
        os.umask(earlier)
    assert len(list(out.rglob("*.safetensors"))) > 4
    allowed = {True: 0o777 & ~umask, False: 0o666 & ~umask}
    assert [path for path in out.rglob("*") if path.stat().st_mode & 0o777 != allowed[path.is_dir()]] == []


@pytest.mark.parametrize(
    ("model", "name", "change"),
    [
        ("format-1/tree", "scorer.rows.weight", put(math.nan)),
        ("format-1/tree", "scorer.rows.bias", put(math.inf)),
        ("format-1/chained", "scorer.bias", put(-math.inf)),
        ("format-1/int8", "scorer.rows.scale", put(-1)),
        ("format-3/calibrated", "scorer.centre", put(math.nan)),
        ("format-3/settled", "LayerNorm.weight", put(-math.inf)),
        ("format-3/backbone", "word_embeddings.weight", put(math.nan)),
        ("format-2/ngrams", "table.weight", put(math.nan)),
        ("format-2/ngrams", "table.starts", put(10**6)),
        ("format-2/ngrams", "table.starts", torch.Tensor.zero_),
        ("format-2/ngrams", "table.keys", lambda keys: keys[3:4].add_(1)),
        ("format-2/ngrams", "table.codes", put(-5)),
        ("format-2/ngrams", "table.codes", torch.Tensor.zero_),
        ("format-2/ngrams", "table.idf", put(math.inf)),
        ("format-2/ngrams", "table.idf", put(-1)),
        ("format-2/compressed", "scorer.rows.starts", put(10**6, 0)),
        ("format-2/compressed", "scorer.rows.offsets", put(255)),
        ("format-2/compressed", "scorer.rows.scale", put(math.nan)),
        ("format-2/compressed", "scorer.rows.steps", put(-1, 0)),
    ],
)
def test_a_damaged_value_is_refused_by_file_and_tensor(tmp_path, model, name, change):
    folder = shutil.copytree(SAVED / model, tmp_path / "model")
    edit(folder / "model.safetensors", name, change)
    with pytest.raises(ValueError, match=rf"model\.safetensors.* is damaged: .*{name}"):
        Model.from_pretrained(folder, **{"num_labels": 3} if "backbone" in model else {})


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    """A hybrid model before its n-grams are fitted, after that, and compressed."""
    folder = tmp_path_factory.mktemp("hybrids")
    model = Model.from_pretrained(save_backbone(folder / "backbone"), num_labels=9, ngrams=True)
    model.save_pretrained(folder / "unfitted")
    model.place_labels(rows(9, 40), progress=False)
    model.save_pretrained(folder / "fitted")
    model.compress(bits=1)
    model.save_pretrained(folder / "compressed")
    return folder


@pytest.mark.parametrize(
    ("model", "name", "change"),
    [
        ("fitted", "classifier.spelling", put(10**6)),
        ("fitted", "beside.classifier.starts", put(-1)),
        ("compressed", "table.keys", torch.Tensor.zero_),
        ("compressed", "table.idf", put(0)),
        ("compressed", "table.rows.offsets", put(0)),
    ],
)
def test_damaged_hybrid_features_are_refused(hybrids, tmp_path, model, name, change):
    folder = shutil.copytree(hybrids / model, tmp_path / "model")
    assert Model.from_pretrained(folder).ngrams.is_fitted
    edit(folder / "model.safetensors", name, change)
    with pytest.raises(ValueError, match=f"is damaged: .*{name}"):
        Model.from_pretrained(folder)


def test_unfitted_ngrams_are_no_damage(hybrids):
    assert not Model.from_pretrained(hybrids / "unfitted").ngrams.is_fitted


@pytest.mark.parametrize("name", ["lora_A.weight", "scorer.rows.weight"])
def test_a_damaged_adapter_is_refused_by_every_loader(tmp_path, name):
    backbone = save_backbone(tmp_path / "backbone")
    folder = tmp_path / "adapter"
    get_peft_model(Model.from_pretrained(backbone, num_labels=9), lora()).save_pretrained(folder)
    edit(folder / "adapter_model.safetensors", name, put(math.nan))
    with pytest.raises(ValueError, match=f"adapter_model.safetensors in .*{name} holds NaN"):
        Model.from_pretrained(folder)
    with pytest.raises(ValueError, match=f"{name} holds NaN"):
        Model.from_pretrained(backbone, num_labels=9).load_adapter(str(folder))
    with pytest.raises(ValueError, match="holds NaN"):
        PeftModel.from_pretrained(Model.from_pretrained(backbone, num_labels=9), folder)


@pytest.mark.parametrize("is_stock", [True, False])
def test_the_damaged_shard_is_named(tmp_path, is_stock):
    model = tf.BertForMaskedLM(bert_config()) if is_stock else tiny_model(num_labels=9)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    name = "layer.0.output.dense.weight"
    shard = next(path for path in tmp_path.glob("*.safetensors") if any(name in key for key in load_file(path)))
    edit(shard, name, put(math.nan))
    with pytest.raises(ValueError, match=f"{shard.name}.*{name}"):
        Model.from_pretrained(tmp_path, num_labels=9)


def test_edited_weights_and_removed_labels_in_fp16_still_load(tmp_path):
    model = tiny_model(num_labels=9).eval()
    model.remove_labels([4])
    model.half().save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["classifier.scorer.rows.bias"][4] == -math.inf
    edit(tmp_path / "model.safetensors", "scorer.rows.weight", put(7))
    loaded = Model.from_pretrained(tmp_path)
    assert loaded.removed_ids.tolist() == [4]
    assert loaded(**batch(), top_k=3).top_log_probs.isfinite().all()


def test_loaded_ngrams_are_saved_with_their_own_tokenizer(tmp_path):
    save_ngrams(tmp_path / "latin", TEXTS)
    save_ngrams(tmp_path / "greek", ["αβγ δ", "εζ", "ηθ", "ικ"])
    with pytest.raises(ValueError, match="belongs to another model"):
        mr.Predictor(tmp_path / "latin", tf.AutoTokenizer.from_pretrained(tmp_path / "greek"))
    Model.from_pretrained(tmp_path / "latin").save_pretrained(tmp_path / "greek")
    assert mr.Predictor(tmp_path / "greek").predict(TEXTS) == mr.Predictor(tmp_path / "latin").predict(TEXTS)


def test_a_load_that_a_save_overtakes_is_refused(tmp_path, monkeypatch):
    save_ngrams(tmp_path, TEXTS)
    load_saved = dispatch.load_saved

    def load_and_be_overtaken(*args):
        loaded = load_saved(*args)
        save_ngrams(tmp_path, TEXTS[::-1])
        return loaded

    monkeypatch.setattr(dispatch, "load_saved", load_and_be_overtaken)
    with pytest.raises(OSError, match="while it was being read"):
        Model.from_pretrained(tmp_path)
