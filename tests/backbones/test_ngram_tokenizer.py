import json
import random
import sys
import time
import unicodedata

import pytest
import torch
from tokenizers import normalizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TokenizersBackend

from hf_mixradix import NgramTokenizer
from hf_mixradix.kernels import ngrams


def ids_of(*texts):
    return NgramTokenizer.of_characters("".join(texts))(list(texts))["input_ids"]


@pytest.mark.parametrize(
    ("marked", "plain"),
    [
        ("مُهَنْدِس", "مهندس"),
        ("مهنـــدس", "مهندس"),
        ("أستاذ", "استاذ"),
        ("מוֹרֶה", "מורה"),
        ("ܡܰܠܦܳܢܳܐ", "ܡܠܦܢܐ"),
        ("Koch\u00adlehrling\u200f", "kochlehrling"),
        ("葛\U000e0100飾", "葛飾"),
    ],
)
def test_optional_marks_make_no_other_word(marked, plain):
    first, second = ids_of(marked, plain)
    assert first == second


@pytest.mark.parametrize(("marked", "plain"), [("कुल", "कल"), ("ข้าว", "ขาว"), ("கல்", "கல"), ("ガス", "カス")])
def test_marks_that_are_letters_stay(marked, plain):
    first, second = ids_of(marked, plain)
    assert first != second


@pytest.mark.parametrize(("arabic", "latin"), ["،,", "؛;", "؟?"])
@pytest.mark.parametrize("in_sentences", [False, True])
def test_arabic_punctuation_separates_words_as_its_latin_twin_does(arabic, latin, in_sentences):
    tokenizer = NgramTokenizer.of_characters(f"طب{arabic}{latin}", in_sentences)
    first, second = tokenizer([f"ط{arabic}ب", f"ط{latin}ب"])["input_ids"]
    assert (first[2] == ngrams.SPACE) == (second[2] == ngrams.SPACE)


def test_a_saved_tokenizer_keeps_its_own_normalizer(tmp_path):
    tokenizer = NgramTokenizer.of_characters("مهندس")
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKD()
    tokenizer.save_pretrained(tmp_path)
    assert NgramTokenizer.from_pretrained(tmp_path)("مُهندس")["input_ids"][2] == ngrams.UNKNOWN


def test_every_decomposition_and_order_of_marks_gets_the_backends_ids():
    everything = map(chr, range(sys.maxunicode + 1))
    characters = [one for one in everything if unicodedata.decomposition(one) or unicodedata.combining(one)]
    marks = list(filter(unicodedata.combining, characters))
    draw = random.Random(0)
    texts = characters + [draw.choice(characters) + "".join(draw.choices(marks, k=4)) for _ in range(2000)]
    tokenizer = NgramTokenizer.of_characters(characters)
    assert tokenizer(texts)["input_ids"] == [one.ids for one in tokenizer.backend_tokenizer.encode_batch(texts)]


def test_a_long_run_of_marks_takes_linear_time():
    tokenizer = NgramTokenizer.of_characters("a")
    start = time.process_time()
    tokenizer("a" + "\u0301\u0316" * 50_000, truncation=True)
    assert time.process_time() - start < 1  # Quadratic time would be tens of seconds.


def test_the_templates_token_is_named_as_in_the_vocabulary_where_javascript_looks_it_up():
    saved = json.loads(NgramTokenizer.of_characters("ab").backend_tokenizer.to_str())
    name = saved["post_processor"]["single"][0]["SpecialToken"]["id"]
    assert saved["model"]["vocab"][name] == ngrams.SPACE


def test_words_keep_their_keys_where_scatter_add_has_32_bits_as_on_mps():
    class Narrow(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.scatter_add.default:
                return function(args[0].int(), args[1], args[2], args[3].int()).long()
            return function(*args, **(kwargs or {}))

    codes = torch.full((4, ngrams.LONGEST + ngrams.WORD_PLACES), ngrams.KEYS - 1)
    with Narrow():
        _, word_keys = ngrams.ngram_keys(torch.full((1, 4096), 3), codes)
    assert word_keys[0, 0] == ngrams.KEYS - 4096


@pytest.mark.parametrize("max_length", [1, 2, 7, 4096])
def test_a_padded_batch_gets_the_backends_ids_before_and_after_its_characters_are_known(max_length):
    characters = "aB .\0\té\u0301\u00adﬁİΣกุ่क़한北😀\U0001d400"
    draw = random.Random(0)
    tokenizer = NgramTokenizer.of_characters(characters[1:])
    tokenizer.model_max_length = max_length
    mixed = ["".join(draw.choices(characters, k=draw.randrange(10))) for _ in range(500)]
    for texts in (mixed, mixed, [""] * 9, ["aB é"] * 9, ["\u00ad\u00ad"] * 9, ["ﬁﬁ"] * 9):
        options = {"padding": True, "truncation": True}
        assert tokenizer(texts, **options) == TokenizersBackend.__call__(tokenizer, texts, **options)
