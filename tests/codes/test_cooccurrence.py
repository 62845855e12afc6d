"""Tokens' vectors from their neighbours, and their codes."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_mixradix.codes import cooccurrence
from hf_mixradix.codes.vocabulary import arbitrary_codes, made_distinct


def test_the_vectors_equal_those_of_a_dense_svd():
    torch.manual_seed(0)
    sequences = [torch.randint(12, (length,)).tolist() for length in (1, 2, 9, 30, 40)]
    counts = torch.zeros(12, 24)
    for ids in sequences:
        for position, token in enumerate(ids):
            for distance, later in enumerate(ids[position + 1 : position + 6], start=1):
                counts[later, token] += 1 / distance
                counts[token, 12 + later] += 1 / distance
    roots = counts.sqrt()
    left, _, _ = torch.linalg.svd(roots / roots.sum(1, keepdim=True) ** 0.5 / roots.sum(0) ** 0.25)
    shortened = left[:, :4] / left[:, :4].norm(dim=1, keepdim=True).sqrt()
    expected = F.normalize(shortened - shortened.mean(0))

    corpus = torch.tensor([token for ids in sequences for token in [*ids, -1]])
    vectors = F.normalize(cooccurrence.cooccurrence_vectors(corpus, 12, 4))
    assert_close(vectors @ vectors.T, expected @ expected.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("corpus", [[0, -1], [0, -1, 1, -1], [0, 0, 0, -1], [0, 1, -1]])
def test_a_corpus_with_little_to_say_gives_finite_vectors(corpus):
    assert cooccurrence.cooccurrence_vectors(torch.tensor(corpus), max(corpus) + 1, 8).isfinite().all()


def test_a_corpus_past_the_limits_still_separates_its_topics(monkeypatch):
    monkeypatch.setattr(cooccurrence, "MAX_OCCURRENCES", 1000)
    monkeypatch.setattr(cooccurrence, "MAX_FACTORISED", 20)
    torch.manual_seed(0)
    topics = torch.randint(4, (400, 1))
    corpus = F.pad(torch.randint(10, (400, 10)) * 4 + topics, (0, 1), value=-1).flatten()
    vectors = F.normalize(cooccurrence.cooccurrence_vectors(corpus, 40, 4))
    assert torch.equal((vectors @ vectors[:4].T).argmax(1), torch.arange(40) % 4)


@pytest.mark.parametrize(("axes", "radix"), [(3, 7), (10, 2), (2, 256)])
def test_codes_are_distinct(axes, radix):
    count = radix**axes
    assert len(arbitrary_codes(torch.arange(count), axes, radix).unique(dim=0)) == count
    codes = made_distinct(torch.zeros(count // 2, axes, dtype=torch.uint8), radix)
    assert len(codes.unique(dim=0)) == count // 2
    assert int(codes.max()) < radix
