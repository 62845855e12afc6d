import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, ndcg_score

import hf_mixradix as mr
from hf_mixradix.fitting import metrics
from hf_mixradix.fitting.metrics import Rankings, rank_labels
from hf_mixradix.heads.label_sets import checked_sets
from hf_mixradix.heads.promises import PrecisionLevel


def test_the_multi_label_metrics_are_those_of_scikit_learn_and_of_their_definitions():
    torch.manual_seed(0)
    hot, counts = torch.rand(60, 20) < 0.1, torch.cat([torch.randint(30, (20,)), torch.tensor([200])])
    scores = (torch.randn(60, 20) + 2.5 * hot - 1.5).sigmoid()
    probabilities, top = scores.double().topk(20)
    rankings = Rankings(top, probabilities, checked_sets(hot, [60], 20), 20, multi_label=True, label_counts=counts)
    found = rankings.classification_metrics(3)

    rarity = 1 + (np.log(200) - 1) * 2.5**0.55 * (counts[:-1].numpy() + 1.5) ** -0.55
    right_sets = [set(row.nonzero()[:, 0].tolist()) for row in hot]
    pairs = [(row, right) for row, right in zip(top[:, :3].tolist(), right_sets, strict=True) if right]
    chosen, labelled = scores > 0.5, hot.any(1)
    used = (hot | chosen).any(0).nonzero()[:, 0].tolist()
    assert len(pairs) < 60
    assert found == pytest.approx(
        {
            "precision_at_1": np.mean([row[0] in right for row, right in pairs]),
            "precision_at_3": np.mean([len(right & {*row}) / 3 for row, right in pairs]),
            "recall_at_3": np.mean([len(right & {*row}) / len(right) for row, right in pairs]),
            "ndcg_at_3": ndcg_score(hot[labelled], scores[labelled], k=3),
            "psp_at_3": sum(rarity[[*right & {*row}]].sum() for row, right in pairs)
            / sum(np.sort(rarity[[*right]])[-3:].sum() for _, right in pairs),
            "micro_f1": f1_score(hot, chosen, average="micro"),
            "macro_f1": f1_score(hot, chosen, average="macro", labels=used),
        }
    )
    assert rankings.exact_match == pytest.approx(accuracy_score(hot, chosen))


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, False),
        ({"kind": "chained"}, False),
        ({"kind": "independent", "placement": "positional"}, False),
        ({"label_order": "circular"}, True),
        ({"label_shape": [4, 5]}, True),
    ],
    ids=str,
)
def test_only_axes_that_mean_something_get_an_accuracy(options, shown):
    head = mr.MixedRadixClassificationHead(8, 20, **options).eval()
    found = rank_labels(head, torch.randn(20, 8), torch.arange(20)).metrics()
    assert ("axis_0_accuracy" in found) == shown


@pytest.mark.parametrize(
    "options",
    [{"placement": [[label % 5] for label in range(20)]}, {"label_order": "linear", "radices": [4, 5]}],
    ids=["taxonomy", "ordered"],
)
def test_single_label_metrics_match_brute_force(monkeypatch, options):
    monkeypatch.setattr(metrics, "BLOCK_SIZE", 32)
    torch.manual_seed(0)
    head = mr.MixedRadixClassificationHead(8, 20, **options).eval()
    features = torch.randn(100, 8)
    head.place_labels(features, torch.arange(100) % 20)
    best = head.logits(features).topk(5).indices
    labels = torch.where(torch.rand(100) < 0.5, best[:, 0], torch.randint(20, (100,)))
    labels[:5] = 23  # The model lacks it.
    features[5:10] = 0
    rankings = rank_labels(head, features, labels, exact=True)

    best[5:10] = -1
    assert torch.equal(rankings.top, best)
    assert not rankings.scores[5:10].any()
    assert int(rankings.has_unseen_label.sum()) == 5
    same_first_digit = head.digits(best[10:, 0])[:, 1] == head.digits(labels[10:])[:, 1]
    used = sorted({*labels.tolist(), *best[:, 0].tolist()} - {-1})
    expected = {
        "accuracy": accuracy_score(labels, best[:, 0]),
        "top5_accuracy": (best == labels[:, None]).any(1).double().mean().item(),
        "axis_1_accuracy": same_first_digit.sum().item() / 100,
        "macro_f1": f1_score(labels, best[:, 0], average="macro", labels=used),
    }
    found = rankings.metrics()
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert rankings.accuracy == rankings.exact_match == found["accuracy"]


def test_a_multi_label_ranking_grows_only_for_blocks_with_many_likely_labels(monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK_SIZE", 2)
    torch.manual_seed(0)
    head = mr.MixedRadixClassificationHead(8, 40, problem_type="multi_label_classification").eval()
    with torch.no_grad():
        head.tree.rows.weight.normal_(std=0.1)
        head.tree.odds.weight.copy_(torch.tensor([0.2, 0.0, 1.0]))
    features = torch.cat([torch.zeros(2, 8), torch.randn(2, 8)])
    likely = head.logits(features) > 0
    likely[:2] = False
    rankings = rank_labels(head, features, checked_sets(likely, [4], 40))
    assert likely.sum(1).max() > 10
    assert rankings.exact_match == 1
    assert (rankings.top[:2] == -1).all()
    assert rank_labels(head, features, torch.zeros(4, dtype=torch.long), k=3).top.shape == (4, 3)


@pytest.mark.parametrize(
    ("multi_label", "wrong_scores", "precision"), [(False, [-1, 0.6, -1], [1, 0.5]), (True, [0.8, 0.6, -1], [0, 0])]
)
def test_decisions_are_wrong_from_the_score_of_their_first_wrong_label(multi_label, wrong_scores, precision):
    top = torch.tensor([[0, 1], [1, 0], [-1, -1]])
    scores = torch.tensor([[0.9, 0.8], [0.6, 0.3], [0, 0]], dtype=torch.float64)
    rankings = Rankings(top, scores, torch.tensor([[0], [0], [0]]), 2, multi_label)
    assert rankings.wrong_scores.tolist() == wrong_scores
    assert [part.tolist() for part in rankings.decided([0.7, 0.6])] == [[1 / 3, 2 / 3], precision]
    assert rankings.calibration_error == round((0.1 + 0.6) / 3, 4)

    levels = [PrecisionLevel(0.7, 0.1, 0, 0), PrecisionLevel(0.8, 0.6, 0, 0), PrecisionLevel(0.9, 0.95, 0, 0)]
    added = rankings.metrics(levels).items() - rankings.metrics().items()
    assert added == {("decided_at_0.8", 2 / 3), ("right_at_0.8", precision[1])}


def test_no_examples_give_empty_rankings():
    head = mr.MixedRadixClassificationHead(8, 20).eval()
    rankings = rank_labels(head, torch.zeros(0, 8), torch.zeros(0, dtype=torch.long))
    assert (len(rankings), rankings.accuracy, rankings.exact_match) == (0, 0, 0)
    with pytest.raises(ValueError, match="2 feature vectors and 1 labels"):
        rank_labels(head, torch.zeros(2, 8), torch.zeros(1, dtype=torch.long))
