"""`compress` on a pretrained token table, in language models and in text encoders."""

import copy
import functools
import pickle

import onnxruntime
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch.testing import assert_close

import hf_mixradix as mr
from benchmarks.coverage import tiny_config
from hf_mixradix.fitting import compression, language_compression
from hf_mixradix.fitting.token_frequencies import counted_frequencies, guessed_frequencies
from hf_mixradix.heads.tree.digit_table import DigitRows
from hf_mixradix.heads.tree.token_compressing import compressed_embedding, compressed_output_tables
from tests import helpers
from tests.cli.test_commands import command
from tests.models.test_files import edit, put

LanguageModel = mr.MixedRadixForCausalLM
Classifier = mr.MixedRadixForSequenceClassification
TOKENS = 5100
IDS = torch.randint(1, 90, (4, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr(language_compression, "GENERATED_LENGTH", 4)


def stock_model(model_type="gpt2", **options):
    torch.manual_seed(0)
    config = tiny_config(model_type)
    config.update({"vocab_size": TOKENS, "pad_token_id": 0, "initializer_range": 0.2, **options})
    return tf.AutoModelForCausalLM.from_config(config).eval()


@functools.cache
def language_pair():
    """A tied model before and after `compress`. Tests must leave them as they are."""
    model = LanguageModel.from_backbone(stock_model())
    small = copy.deepcopy(model)
    small.compress()
    return model, small


def encoder(model_class=Classifier, **options):
    torch.manual_seed(0)
    backbone = tf.BertModel(helpers.bert_config(vocab_size=TOKENS, initializer_range=0.2))
    model = model_class.from_backbone(backbone, **{"num_labels": 30, **options}).eval()
    model.processing_class = helpers.tokenizer()
    return model


@functools.cache
def classifier_pair():
    model = encoder()
    model.place_labels(helpers.rows(30, 200), progress=False)
    small = copy.deepcopy(model)
    small.compress()
    return model, small


def divergence(model, other):
    old, new = model(IDS).logits, other(IDS).logits
    return float((old.exp() * (old - new)).sum(-1).mean().detach())


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


def relative_errors(table, weight):
    return (table.read(None) - weight).norm(dim=1) / weight.norm(dim=1)


@pytest.mark.parametrize(
    ("model_type", "options", "tables"),
    [
        ("gpt2", {}, 1),
        ("llama", {"tie_word_embeddings": False}, 2),
        ("gemma", {}, 1),  # Its embedding scales its rows.
        ("bert", {"is_decoder": True}, 1),  # Its output bias has two names.
        ("gpt2", {"vocab_size": 300}, 0),
    ],
)
def test_a_language_model_keeps_its_scores_and_saves_no_flat_table(model_type, options, tables, tmp_path):
    model = LanguageModel.from_backbone(stock_model(model_type, **options))
    small = copy.deepcopy(model)
    report = small.compress(bits=4)
    assert 0 < divergence(model, small) < 0.02
    loaded = reloaded(small, tmp_path)
    assert_close(loaded(IDS).logits, small(IDS).logits, atol=0, rtol=0)

    saved = load_file(tmp_path / "model.safetensors")
    assert sum(tensor.nbytes for tensor in saved.values()) == report.bytes_after < report.bytes_before
    assert report.bytes_before < 1.2 * sum(weight.nbytes for weight in model.parameters())
    assert sum(name.endswith(("rows.centres", "table.centres")) for name in saved) == tables
    is_flat = [tensor.is_floating_point() and tensor.shape == (model.head.num_labels, 32) for tensor in saved.values()]
    assert not any(is_flat)


def test_a_half_precision_language_model_serves_through_the_pipeline(tmp_path):
    model = LanguageModel.from_backbone(stock_model().bfloat16())
    model.processing_class = helpers.tokenizer()
    model.compress(bits=4)
    assert divergence(language_pair()[0], model) < 0.02
    model.save_pretrained(tmp_path)
    served = mr.pipeline("text-generation", model=str(tmp_path), device="cpu")
    assert served("w1 w2", max_new_tokens=2)[0]["generated_text"].startswith("w1 w2")


@pytest.mark.parametrize("is_placed", [False, True])
def test_generation_takes_the_tokens_that_the_dense_logits_choose(is_placed, tmp_path):
    small = language_pair()[1]
    if is_placed:
        small = mr.from_flat(stock_model(), torch.randint(TOKENS, (32, 32)).split(8), agreement=0.5, progress=False)
        small.compress(bits=3)
    tokens = reloaded(small, tmp_path).generate(IDS, max_new_tokens=4, min_new_tokens=4)
    assert torch.equal(tokens[:, 9:], small(tokens).logits[:, 8:-1].argmax(2))
    assert torch.equal(small.next_tokens(IDS, k=1).labels, tokens[:, 9:10])
    assert torch.equal(small.generate(IDS, max_new_tokens=4, min_new_tokens=4, generation_scores="all"), tokens)


def test_held_out_sequences_choose_the_size_and_give_the_perplexity():
    model = language_pair()[0]
    sequences = [ids[: 3 + 2 * index] for index, ids in enumerate(IDS.tolist())]
    small = copy.deepcopy(model).train()
    state = torch.get_rng_state()
    report = small.compress(iter(sequences), max_loss=0.005)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in small.modules())
    assert small.generation_config.to_dict() == model.generation_config.to_dict()

    def perplexity(one):
        losses = [one(torch.tensor([ids]), labels=torch.tensor([ids]), reduction="sum").loss for ids in sequences]
        return float((sum(losses) / 20).exp().detach())

    assert report.tokens == 20
    assert report.perplexity_before == pytest.approx(perplexity(model), rel=1e-3)
    assert report.perplexity_after == pytest.approx(perplexity(small.eval()), rel=1e-3)
    assert report.perplexity_after <= 1.005 * report.perplexity_before
    assert report.token_bits > language_compression.TOKEN_BITS[0]
    assert "perplexity on 20 held-out tokens" in str(report)


def test_after_an_error_a_language_model_is_as_it_was(monkeypatch):
    original = language_pair()[0]
    model = copy.deepcopy(original)
    monkeypatch.setattr(language_compression, "TOKEN_BITS", (0.5,))
    for given, options, message in [
        (None, {"max_loss": 1e-6}, "even the largest size"),
        (["a text"], {}, "tokenize it first"),
        ({"input_ids": [[5, 6]]}, {}, "an item for each example"),
        ([{"text": "a text"}], {}, "preprocess it"),
        ([[5]], {}, "no token to predict"),
        ([], {}, "no token to predict"),
        ([[5, TOKENS]], {}, str(TOKENS)),
        (None, {"bits": 9}, "bits is 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.compress(given, **options)
    assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert model.config.to_dict() == original.config.to_dict()
    assert model.get_input_embeddings().weight is model.head.tree.rows.weight


def test_what_a_compressed_language_model_cannot_do_says_why(tmp_path):
    model, small = map(copy.deepcopy, language_pair())
    trainer = mr.MixedRadixTrainer(small, helpers.arguments(tmp_path), train_dataset=IDS.tolist())
    for call in (small.compress, trainer.train, lambda: small.train()(IDS, labels=IDS)):
        with pytest.raises(ValueError, match="can only predict"):
            call()
    with pytest.raises(ValueError, match="compressed token table"):
        mr.to_flat(small)
    with pytest.raises(ValueError, match="only a whole language model"):
        model.head.compress()
    with pytest.raises(ValueError, match="takes no other head"):
        Classifier.from_backbone(small.backbone, num_labels=3)
    with pytest.raises(ValueError, match="digits already"):
        LanguageModel.from_config(tiny_config("gpt2"), vocabulary="digits").compress()

    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    with pytest.raises(ValueError, match="before merge_and_unload"):
        peft.get_peft_model(model, lora).compress()
    for one in (small, reloaded(small, tmp_path)):
        with pytest.raises(ValueError, match="can only predict"):
            peft.get_peft_model(one, lora).train()(IDS, labels=IDS)


@pytest.mark.parametrize("pair", [language_pair, classifier_pair])
def test_copies_and_casts_keep_the_scores(pair, tmp_path):
    small = pair()[1]
    expected = small(IDS).logits
    assert_close(pickle.loads(pickle.dumps(small))(IDS).logits, expected, atol=0, rtol=0)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        for cast in (copy.deepcopy(small).to(dtype), reloaded(small, tmp_path, dtype=dtype)):
            assert cast.get_input_embeddings()(IDS).dtype == cast.dtype == dtype
            assert (cast(IDS).logits.exp() - expected.exp()).abs().sum(-1).mean() < 0.1
    assert small.get_input_embeddings()(IDS).dtype == torch.float32
    with pytest.raises(ValueError, match=f"from 0 to {TOKENS - 1}"):
        small(-IDS)


@pytest.mark.parametrize("pair", [language_pair, classifier_pair])
def test_onnx_gives_the_same_answers(pair, tmp_path):
    small = pair()[1]
    mr.export_onnx(small, tmp_path / "model.onnx", {"input_ids": IDS[:1, :4]}, top_k=2)
    log_probs, labels = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input_ids": IDS.numpy()})
    expected = small(IDS).logits.topk(2)
    assert_close(torch.from_numpy(log_probs), expected.values, atol=1e-3, rtol=1e-3)
    assert torch.equal(torch.from_numpy(labels), expected.indices)


@pytest.mark.parametrize(
    ("pair", "name", "change"),
    [
        (language_pair, "rows.offsets", put(255)),
        (classifier_pair, "table.offsets", put(255)),
        (classifier_pair, "table.scale", put(-1)),
        (classifier_pair, "table.steps", put(torch.nan)),
    ],
)
def test_a_damaged_table_is_refused(pair, name, change, tmp_path):
    small = pair()[1]
    small.save_pretrained(tmp_path)
    edit(tmp_path / "model.safetensors", name, change)
    with pytest.raises(ValueError, match=f"is damaged: .*{name}"):
        type(small).from_pretrained(tmp_path)


@pytest.mark.parametrize("change", [put(16), put(10, 4), put(1, 5)], ids=["shared", "own", "high byte"])
def test_a_damaged_vocabulary_of_digits_is_refused(change, tmp_path):
    model = LanguageModel.from_config(tiny_config("gpt2"), vocabulary="digits", vocabulary_sizes=[4, 16, 3])
    reloaded(model, tmp_path)
    edit(tmp_path / "model.safetensors", "rows.codes", change)
    with pytest.raises(ValueError, match=r"is damaged: .*rows\.codes"):
        LanguageModel.from_pretrained(tmp_path)


def test_a_classifier_is_measured_and_calibrated_as_it_is_served(tmp_path):
    model = copy.deepcopy(classifier_pair()[0])
    # The second segment's ids are not among the tokens that encoded examples keep.
    rows = [row | {"token_type_ids": [0] * (len(row["input_ids"]) - 1) + [1]} for row in helpers.rows(30, 300, seed=1)]
    model.calibrate(rows)
    report = model.compress(iter(rows), bits=0.5)
    assert report.token_bits == 0.5
    assert report.bytes_after < report.bytes_before / 3
    batch = helpers.tokenizer().pad(rows, return_tensors="pt")
    accuracy = float((model(**batch).logits.argmax(1) == batch["labels"]).double().mean())
    assert report.accuracy_before > report.accuracy_after == pytest.approx(accuracy, abs=1e-4)
    assert model.fitted.accuracy == pytest.approx(accuracy, abs=1e-4)

    loaded = reloaded(model, tmp_path)
    assert loaded.calibration == model.calibration is not None
    texts = [helpers.text_of(label, 0) for label in range(5)]
    expected = model(**helpers.tokenizer()(texts, return_tensors="pt")).logits.argmax(1).tolist()
    served = mr.pipeline("text-classification", model=str(tmp_path), device="cpu")
    assert [answer["label"] for answer in served(texts)] == [f"LABEL_{label}" for label in expected]
    answers = mr.Predictor(model).predict(texts)
    assert [answer["predictions"][0]["label"] for answer in answers] == [f"LABEL_{label}" for label in expected]


def test_the_command_reads_its_rows_again_with_the_new_table(tmp_path):
    names = [f"n{label}" for label in range(30)]
    model = encoder(label_names=names)
    model.place_labels(helpers.rows(30, 200), progress=False)
    model.save_pretrained(tmp_path / "old")
    texts = [helpers.text_of(index % 30, 0) + f" w{index % 89} w{index % 83}" for index in range(300)]
    file = tmp_path / "rows.csv"
    file.write_text("text,label\n" + "".join(f"{text},{names[index % 30]}\n" for index, text in enumerate(texts)))
    command("compress", tmp_path / "old", "--validation-file", file, "--bits", 0.5, "--output-dir", tmp_path / "new")

    def accuracy(one):
        top = one(**helpers.tokenizer()(texts, return_tensors="pt")).logits.argmax(1)
        return float((top == torch.arange(300) % 30).double().mean())

    loaded = Classifier.from_pretrained(tmp_path / "new")
    assert loaded.fitted.accuracy == pytest.approx(accuracy(loaded), abs=1e-4) != accuracy(model)
    assert "bits for a token's weight" in (tmp_path / "new" / "README.md").read_text()


def test_a_token_table_that_loses_too_much_or_cannot_be_judged_stays(monkeypatch, caplog):
    original = classifier_pair()[0]
    rows = helpers.rows(30, 100, seed=1)
    monkeypatch.setattr(compression, "TOKEN_BITS", (0.5,))
    for held_out in (rows, original.precompute_features(rows, progress=False)):
        model = copy.deepcopy(original)
        assert model.compress(held_out, max_loss=1e-4).token_bits is None
        assert_close(model.backbone.state_dict(), original.backbone.state_dict(), atol=0, rtol=0)
    assert "The backbone stays as it is" in caplog.text


def test_models_that_share_a_backbone_stay_as_they_were_and_a_compressed_one_takes_new_heads(tmp_path):
    model = copy.deepcopy(classifier_pair()[0])
    before = model(IDS).logits
    other = model.with_new_head()
    other.compress(bits=1)
    assert_close(reloaded(model, tmp_path)(IDS).logits, before, atol=0, rtol=0)

    for new in (other.with_new_head(num_labels=3), Classifier.from_backbone(other.backbone, num_labels=3)):
        helpers.trainer(new, tmp_path, helpers.rows(3, 16), max_steps=1).train()
        assert new.compress().token_bits is None
        assert_close(reloaded(new, tmp_path)(IDS).logits, new.eval()(IDS).logits)


def test_an_embedding_with_two_names_and_a_token_classifier(tmp_path):
    config = tf.T5Config(vocab_size=TOKENS, d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model = mr.MixedRadixForTokenClassification.from_backbone(tf.T5EncoderModel(config), num_labels=3).eval()
    before = model.encode({"input_ids": IDS})[0]
    report = model.compress([{"input_ids": ids, "labels": ids % 3} for ids in IDS], bits=4)
    after = reloaded(model, tmp_path).encode({"input_ids": IDS})[0]
    assert report.rows == IDS.numel()
    assert report.bytes_after < report.bytes_before / 2
    assert_close(after, model.encode({"input_ids": IDS})[0])
    assert 0 < (after - before).norm() < 0.1 * before.norm()


def test_an_embedding_that_does_more_than_look_up_rows_stays():
    class Squashed(torch.nn.Embedding):
        def forward(self, input_ids):
            return (9 * super().forward(input_ids)).sin()

    model = encoder()
    model.backbone.embeddings.word_embeddings.__class__ = Squashed
    assert model.compress().token_bits is None


def test_common_tokens_get_more_bits_and_no_row_is_ruined():
    weight = torch.randn(TOKENS, 24) + 1
    weight[-1] = 0
    weight[-2] *= 50
    weight[-3] /= 50
    table = compressed_embedding(weight, 1 / torch.arange(1.0, TOKENS + 1) ** 3, bits=2.5)
    errors = relative_errors(table, weight)[:-1]
    assert isinstance(table, DigitRows)
    assert errors[:100].mean() < errors[-1000:].mean() / 2
    assert errors.max() < 0.5
    assert not table.read(None)[-1].any()


def test_logits_survive_features_with_a_large_mean_and_a_few_wide_columns():
    head = mr.MixedRadixClassificationHead(32, TOKENS, normalize=False)
    features = torch.randn(600, 32) + 20
    features[:, :2] *= 30
    with torch.no_grad():
        head.tree.rows.weight.normal_(std=0.3)[:, :2] /= 30
        table = compressed_output_tables(head.tree, features[:500], torch.ones(TOKENS), bits=3)[-1]
        expected = head.tree.rows(features[500:])
    spread = expected.std(0).mean()
    assert (table(features[500:]) - expected).square().mean().sqrt() < 0.25 * spread


def test_frequencies_favour_special_tokens_and_no_sequence_counts_for_itself():
    model = encoder()
    model.backbone.config.eos_token_id = TOKENS - 1
    guessed = guessed_frequencies(model, TOKENS)
    assert guessed[-1] > guessed[10] > guessed[-2] > 0
    input_ids = torch.tensor([[1, 1, 1, 2, 0], [1, 3, 3, 2, 0]])
    counted = counted_frequencies([{"input_ids": input_ids, "attention_mask": input_ids > 0}], 4)
    assert counted.tolist() == [0, 1 / 8, 1 / 8, 0]
