import math
import pickle
import random
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.backbones.ngrams import fitting
from hf_mixradix.backbones.ngrams.table import hash_table_order
from hf_mixradix.kernels import ngrams
from hf_mixradix.kernels.cpu import ngrams as cpu_ngrams

TEXTS = [
    "Head chef",
    "head  CHEF, pastry\tchef",
    "Café ﬁtter (2nd class)",
    "a a a b a",
    "พ่อครัวใหญ่ของโรงแรมในกรุงเทพมหานคร",
    "北京大学 教授",
    "ΟΔΟΣ İstanbul 한국어 😀",
    "c++ [PAD] [UNK]",
]
OTHERS = ["", "  ", "chef", "chef head", "ж", "cheжf 北京", "กุ่ง กุ่ง", "\x00x\u00a0y\u00ad"]


@pytest.fixture(scope="module")
def fitted():
    return mr.fit_ngrams(TEXTS, hidden_size=8)


def spelt_ngrams(tokenizer, text):
    """Return the sets of a text's character n-grams, and of its words and word pairs."""
    words = tokenizer.backend_tokenizer.normalizer.normalize_str(text).split()
    pieces = {f" {word} "[at : at + size] for word in words for size in range(1, 5) for at in range(len(word) + 2)}
    return pieces - {" "}, {tuple(words[at : at + size]) for size in (1, 2) for at in range(len(words))}


def dense_weights(kernels, model, ids):
    rows, weights = kernels.weighted_rows(ids, model.table.vocabulary)
    assert not weights[rows < 0].any()
    return torch.zeros(len(ids), len(model.table.keys)).scatter_add(1, rows.long().clamp_min(0), weights)


@pytest.mark.parametrize("kernels", [ngrams, cpu_ngrams])
def test_weights_are_the_tf_idf_of_the_spelt_ngrams(fitted, kernels):
    model, tokenizer = fitted
    counts = Counter(gram for text in TEXTS for family in spelt_ngrams(tokenizer, text) for gram in family)
    assert len(counts) == model.config.num_ngrams
    expected = torch.zeros(len(TEXTS + OTHERS), len(counts))
    for row, text in zip(expected, TEXTS + OTHERS, strict=True):
        for family, length in zip(spelt_ngrams(tokenizer, text), (1, 0.5), strict=True):
            idf = torch.tensor([(gram in family) * (1 + math.log(9 / (1 + n))) for gram, n in counts.items()])
            row += length * torch.nn.functional.normalize(idf, dim=0)
    found = dense_weights(kernels, model, tokenizer(TEXTS + OTHERS, padding=True, return_tensors="pt").input_ids)
    # The rows are in another order, which changes neither of these.
    assert_close(found.sort(1).values, expected.sort(1).values)
    assert_close(found @ found.T, expected @ expected.T)


def test_sentences_keep_only_the_short_ngrams_of_scripts_without_spaces():
    texts = ["the cook of a small ship bakes bread at night", "we drive the x北京 bus to กุ้ง and back a lot"]
    model, tokenizer = mr.fit_ngrams(texts, hidden_size=4)
    runs, words = (set().union(*part) for part in zip(*(spelt_ngrams(tokenizer, text) for text in texts), strict=True))
    kept = {run for run in runs if len(run) == 4 or not run.isascii()}
    assert {"北", "x北", "กุ"} < kept
    assert model.config.num_ngrams == len(kept) + len(words)


def test_punctuation_parts_the_words_of_sentences_but_not_of_names():
    for texts, parts in (["we teach AI to cook bread on a small ship"], True), (["AI", "cook"], False):
        model, tokenizer = mr.fit_ngrams(texts, hidden_size=4)
        plain, *marked = model(**tokenizer(["AI", "AI.", "'AI'?", "-AI/"], padding=True, return_tensors="pt"))[0]
        assert [torch.allclose(plain, one) for one in marked] == [parts] * 3


def test_label_texts_keep_the_ngrams_that_they_alone_have():
    model, tokenizer = mr.fit_ngrams(["cook", "cook", "pilly"], min_count=2, label_texts={"01": "nurse", "vet": None})
    read = model(**tokenizer(["cook", "nurse", "vet", "pilly"], padding=True, return_tensors="pt")).pooler_output.any(1)
    assert read.tolist() == [True, True, True, False]


def test_label_texts_may_be_none():
    without, _ = mr.fit_ngrams(TEXTS, label_texts=None, hidden_size=4)
    empty, _ = mr.fit_ngrams(TEXTS, label_texts=[], hidden_size=4)
    assert_close(without.table.vocabulary, empty.table.vocabulary)


def test_the_kernel_agrees_with_the_reference_on_random_texts():
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcde  ", k=rng.randrange(60))) for _ in range(200)]
    model, tokenizer = mr.fit_ngrams(texts[:100], max_ngrams=500, hidden_size=4)
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    assert_close(dense_weights(cpu_ngrams, model, ids), dense_weights(ngrams, model, ids))


@pytest.mark.parametrize("side", ["left", "right"])
def test_features_do_not_depend_on_padding_or_on_the_batch(fitted, side):
    model, tokenizer = fitted
    alone = torch.cat([model(**tokenizer(text, return_tensors="pt")).pooler_output for text in TEXTS + OTHERS])
    batch = tokenizer(TEXTS + OTHERS, padding=True, padding_side=side, return_attention_mask=True, return_tensors="pt")
    assert_close(model(batch.input_ids).pooler_output, alone)
    assert_close(model(batch.input_ids.masked_fill(batch.attention_mask == 0, 5), batch.attention_mask)[0], alone)
    assert [text for text, row in zip(TEXTS + OTHERS, alone, strict=True) if not row.any()] == ["", "  ", "ж"]


def test_prediction_without_gradients_reads_the_live_table():
    model, tokenizer = mr.fit_ngrams(TEXTS, hidden_size=19)
    ids = tokenizer((TEXTS + OTHERS) * 20, padding=True, return_tensors="pt").input_ids
    for change in (torch.Tensor.neg_, torch.randn_like, torch.Tensor.double):
        model.table.weight.data = change(model.table.weight.data)
        with torch.no_grad():
            found = model(ids)[0]
        assert_close(found, model(ids)[0])


def test_a_parameter_subclass_takes_the_fused_kernel_but_a_tensor_subclass_does_not(monkeypatch):
    class WatchedParameter(torch.nn.Parameter):
        data = grad = property(lambda self: pytest.fail("prediction must not use .data or .grad"))

    class WrappedTensor(torch.Tensor):
        pass

    model, tokenizer = mr.fit_ngrams(TEXTS, hidden_size=8)
    ids = tokenizer(TEXTS, padding=True, return_tensors="pt").input_ids
    expected = model(ids)[0]
    row_sums = Mock(wraps=cpu_ngrams.row_sums)
    monkeypatch.setattr(cpu_ngrams, "row_sums", row_sums)
    with torch.no_grad():
        model.table.weight.__class__ = WatchedParameter
        assert_close(model(ids)[0], expected)
        assert row_sums.call_count == 1
        model.table.weight = torch.nn.Parameter(model.table.weight.detach().as_subclass(WrappedTensor))
        assert_close(model(ids)[0].as_subclass(torch.Tensor), expected)
        assert row_sums.call_count == 1


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_are_those_of_a_matrix_product(sparse):
    model, tokenizer = mr.fit_ngrams(TEXTS, hidden_size=8)
    mr.set_sparse_gradients(model, sparse)
    ids, grad = tokenizer(OTHERS, padding=True, return_tensors="pt").input_ids, torch.randn(len(OTHERS), 8)
    features, weights = model(ids).pooler_output, 50 * dense_weights(ngrams, model, ids)
    features.backward(grad)
    assert_close(features, weights @ model.table.weight)
    assert model.table.weight.grad.is_sparse == sparse
    assert_close(model.table.weight.grad.to_dense(), weights.T @ grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"truncation": True}, {"padding": True, "truncation": True}])
def test_the_tokenizers_fast_path_gives_the_stock_ids(fitted, options):
    tokenizer, texts = pickle.loads(pickle.dumps(fitted[1])), [*TEXTS, *OTHERS, "chef " * 900]
    for text in (texts, texts[1], ""):
        assert tokenizer(text, **options) == tf.TokenizersBackend.__call__(tokenizer, text, **options)
    for kind in ("pt", "np") if "padding" in options else ():
        stock = tf.TokenizersBackend.__call__(tokenizer, texts, return_tensors=kind, **options)
        assert_close(dict(tokenizer(texts, return_tensors=kind, **options)), dict(stock))


def test_the_auto_classes_load_the_backbone_and_its_tokenizer(fitted, tmp_path):
    for part in fitted:
        part.save_pretrained(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    model, tokenizer = tf.AutoModel.from_pretrained(tmp_path), tf.AutoTokenizer.from_pretrained(tmp_path)
    assert (type(model), type(tokenizer)) == (mr.NgramModel, mr.NgramTokenizer)
    batch = fitted[1](TEXTS, padding=True, return_tensors="pt")
    assert_close(model(**tokenizer(TEXTS, padding=True, return_tensors="pt"))[0], fitted[0](**batch)[0])
    plain = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    plain.encode_special_tokens = True
    assert [plain.encode(text).ids for text in TEXTS + OTHERS] == tokenizer(TEXTS + OTHERS).input_ids
    assert mr.MixedRadixForSequenceClassification.from_pretrained(tmp_path, num_labels=3)(**batch).logits.shape == (
        8,
        3,
    )


def test_the_commonest_ngrams_are_kept_however_the_texts_are_read(monkeypatch):
    texts = ["ab"] * 5 + list("cdefghijk")
    whole = mr.fit_ngrams(texts, max_ngrams=9)[0]
    monkeypatch.setattr(fitting, "TEXTS_PER_CHUNK", 2)
    model, tokenizer = mr.fit_ngrams(texts, max_ngrams=9)
    assert_close(model.table.vocabulary, whole.table.vocabulary)
    assert (dense_weights(ngrams, model, tokenizer("ab", return_tensors="pt").input_ids) > 0).all()


def test_among_many_texts_an_ngram_must_be_in_two(monkeypatch):
    monkeypatch.setattr(fitting, "MANY_TEXTS", 3)
    alone = mr.fit_ngrams(["ab"])[0].table.keys
    assert_close(mr.fit_ngrams(["ab", "ab", "cd cd"])[0].table.keys, alone)
    assert len(mr.fit_ngrams(["ab", "ab", "cd"], min_count=1)[0].table.keys) == 2 * len(alone)


def test_an_overfull_bucket_loses_the_ngrams_that_an_export_would_miss():
    keys = 20 * torch.arange(10)  # All in the first of 20 buckets.
    kept, starts = hash_table_order(keys, buckets_per_key=2)
    assert len(kept) == ngrams.BUCKET_SIZE
    assert starts.diff().max() <= ngrams.BUCKET_SIZE
    assert_close(keys[kept] % (len(starts) - 1), torch.repeat_interleave(starts.diff()))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("chef", {}, "^texts is a str, 'chef', but must be a list"),
        (TEXTS, {"label_texts": "cook"}, "^label_texts is a str, 'cook', but must be a list"),
        (iter(TEXTS), {}, "read twice"),
        (["chef", None], {}, "None at position 1"),
        ([], {}, "0 text"),
        (["", " "], {}, "no n-gram"),
        (TEXTS, {"min_count": 9}, "lower min_count"),
        (TEXTS, {"max_ngrams": 0}, "max_ngrams"),
        (TEXTS, {"max_ngrams": 2**23}, "lower max_ngrams or hidden_size"),
        (TEXTS, {"dropout": 1}, "dropout is 1"),
    ],
)
def test_bad_arguments_are_named(texts, options, message):
    with pytest.raises(ValueError, match=message):
        mr.fit_ngrams(texts, **options)


def test_another_tokenizers_ids_and_labels_for_tokens_are_refused(fitted):
    with pytest.raises(ValueError, match="input_ids holds 2023.*use the tokenizer"):
        fitted[0](torch.tensor([[101, 2023]]))
    with pytest.raises(ValueError, match="return_tensors"):
        fitted[0](**fitted[1](TEXTS))
    with pytest.raises(ValueError, match="one vector for a whole text"):
        mr.MixedRadixForTokenClassification.from_backbone(fitted[0], num_labels=3)
