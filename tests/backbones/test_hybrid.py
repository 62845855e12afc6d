import random

import pytest
import tokenizers
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.backbones.ngrams import hybrid
from tests import helpers

Model = mr.MixedRadixForSequenceClassification


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return helpers.save_backbone(tmp_path_factory.mktemp("backbone"))


def train(model, folder, rows=None, resume=None, **options):
    options = {"max_steps": 12, "per_device_train_batch_size": 32, **options}
    trainer = helpers.trainer(model, folder, rows or helpers.rows(60, 400), **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.fixture(scope="module")
def trained(backbone, tmp_path_factory):
    return train(Model.from_pretrained(backbone, num_labels=60, ngrams=True), tmp_path_factory.mktemp("run"))


def subword_tokenizer(kind, texts):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers, tokenizers.decoders
    backend.pre_tokenizer, backend.decoder = (getattr(step, kind)() for step in steps)
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=60, special_tokens=["<pad>"]))
    return tf.TokenizersBackend(tokenizer_object=backend, pad_token="<pad>")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["WordPiece", "ByteLevel", "Metaspace"])
def test_tokens_give_the_features_of_the_text_that_they_spell(kind, side):
    rng = random.Random(0)
    texts = [
        " ".join(f"w{rng.randrange(20)}" + "".join(rng.choices("abcde", k=n % 4)) for n in range(k)) for k in range(9)
    ]
    tokenizer = helpers.tokenizer() if kind == "WordPiece" else subword_tokenizer(kind, texts)
    part = hybrid.TokenNgrams(4).eval()
    torch.manual_seed(0)
    part.load_state_dict(hybrid.fitted_state(tokenizer, tokenizer(texts).input_ids, [], part.width), strict=False)
    torch.manual_seed(0)
    alone, speller = mr.fit_ngrams(texts)
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    expected = torch.nn.functional.normalize(alone(**speller(texts, padding=True, return_tensors="pt"))[0])
    assert_close(part(torch.zeros(9, 4), batch.input_ids, batch.attention_mask)[:, 4:], expected)


def test_characters_that_are_split_into_bytes_stay_apart():
    tokenizer = subword_tokenizer("ByteLevel", ["a", *"北京大学教授กขคงจฉ"])
    pieces = hybrid.token_texts(tokenizer)
    assert len({"".join(pieces[token] for token in ids) for ids in tokenizer(list("北京大学教授")).input_ids}) == 6


def test_the_ngrams_are_learnt_saved_and_exported(trained, tmp_path):
    model, batch = trained.model.eval(), helpers.batch(6)
    assert trained.evaluate(helpers.rows(60, 100, seed=1))["eval_accuracy"] > 0.95
    trained.save_model(str(tmp_path))
    for options in ({}, {"ngrams": True}):
        loaded = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
        assert_close(loaded(**batch).logits, model(**batch).logits)
    with pytest.raises(ValueError, match="ngrams is False, but the checkpoint has True"):
        Model.from_pretrained(tmp_path, ngrams=False)
    onnxruntime = pytest.importorskip("onnxruntime")
    mr.export_onnx(model, tmp_path / "model.onnx", helpers.batch(1), top_k=1)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {n: v.numpy() for n, v in batch.items()})
    assert_close(torch.from_numpy(found[0]), model(**batch, top_k=1).top_log_probs, atol=1e-4, rtol=1e-3)


def test_a_resumed_run_ends_with_the_same_weights(backbone, tmp_path):
    models = [Model.from_pretrained(backbone, num_labels=60, ngrams=True) for _ in range(2)]
    train(models[0], tmp_path, save_strategy="steps", save_steps=6)
    train(models[1], tmp_path / "again", resume=str(tmp_path / "checkpoint-6"))
    assert_close(models[1].state_dict(), models[0].state_dict())


def test_precomputed_features_still_train_the_ngrams(backbone, tmp_path):
    model, rows = Model.from_pretrained(backbone, num_labels=60, ngrams=True), helpers.rows(60, 400)
    features = model.precompute_features(rows, progress=False)
    model.place_labels(features, progress=False)
    before = model.ngrams.table.weight.clone()
    trainer = train(model, tmp_path, features)
    assert not torch.equal(model.ngrams.table.weight, before)
    assert_close(trainer.predict(features[:9]).predictions, trainer.predict(rows[:9]).predictions)


def test_an_adapter_trains_and_saves_them(backbone, tmp_path):
    peft = pytest.importorskip("peft")
    model = Model.from_pretrained(backbone, num_labels=60, ngrams=True)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    train(model, tmp_path).save_model()
    assert model.ngrams.is_fitted
    assert_close(Model.from_pretrained(tmp_path)(**helpers.batch()).logits, model.eval()(**helpers.batch()).logits)


def test_a_multi_label_model_has_wider_ones_and_keeps_their_width(backbone, tmp_path, monkeypatch):
    model = Model.from_pretrained(backbone, num_labels=60, ngrams=True, problem_type="multi_label_classification")
    rows = [row | {"labels": [row["labels"]]} for row in helpers.rows(60, 120)]
    train(model, tmp_path, rows).save_model()
    monkeypatch.setattr("hf_mixradix.backbones.ngrams.model.MAX_LABELS_AT_MULTI_LABEL_WIDTH", 10)
    loaded = Model.from_pretrained(tmp_path)
    assert (loaded.ngrams.width, loaded.with_new_head().ngrams.width) == (256, 128)
    assert_close(loaded(**helpers.batch()).logits, model.eval()(**helpers.batch()).logits)


def test_a_new_head_gets_new_ngrams(trained):
    assert not trained.model.with_new_head(num_labels=5).ngrams.is_fitted


def test_what_cannot_be_spelt_is_refused(backbone, trained):
    with pytest.raises(ValueError, match="labels whole texts"):
        mr.MixedRadixForTokenClassification.from_pretrained(backbone, num_labels=3, ngrams=True)
    with pytest.raises(ValueError, match="needs the tokenizer"):
        helpers.tiny_model(num_labels=3, ngrams=True).place_labels(helpers.rows(3, 9))
    with pytest.raises(ValueError, match="needs input_ids"):
        trained.model(inputs_embeds=torch.zeros(1, 2, 32))
