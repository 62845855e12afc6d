"""Tables as digits, against the rows that the saved format says they spell."""

import copy

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.heads.digit_sizes import compressed_bytes
from hf_mixradix.heads.tree.digit_table import DigitTable, allocate_stages
from hf_mixradix.kernels.cpu import digit_fitting
from tests.helpers import clustered, tree_state

COUNT, WIDTH = 5003, 40


def decoded(table, row):
    first, last = (int(table.starts[at // 16]) + int(table.offsets[at]) for at in (row, row + 1))
    subspaces = [
        sum(
            table.centres[stage, subspace, int(digit)] * table.steps[stage, subspace]
            for stage, digit in enumerate(digits)
        )
        for subspace, digits in enumerate(table.weight[first:last].T)
    ]
    return torch.cat(subspaces)[: table.width] * table.scale[row]


@pytest.fixture(scope="module")
def heads():
    torch.manual_seed(0)
    head = mr.MixedRadixClassificationHead(WIDTH, COUNT).eval()
    head.place_labels(centres := clustered(COUNT, WIDTH), torch.arange(COUNT))
    head.tree.set_live(torch.arange(COUNT) != 7)
    (small := copy.deepcopy(head)).compress(bits=3)
    return head, small, centres[:200] + 0.3 * torch.randn(200, WIDTH)


@pytest.mark.parametrize(("count", "width"), [(3, 5), (700, 16), (700, 37)])
def test_every_way_of_reading_gives_the_rows_that_the_digits_spell(count, width, monkeypatch):
    rows = torch.randn(count, width, generator=torch.Generator().manual_seed(0)) * torch.arange(count)[:, None]
    table = DigitTable.fitted(rows.__getitem__, 1 + torch.arange(count) % 3, rows)
    ids = torch.tensor([[0, 1], [2, -1]])
    expected = torch.stack([decoded(table, row % count) for row in ids.flatten().tolist()]).view(2, 2, width)
    assert_close(table.read(ids), expected)
    assert_close((table.read(None) * rows).sum(1), rows.square().sum(1), atol=0, rtol=2**-8)
    assert_close(table(rows[:2], slice(1, None, 2)), rows[:2] @ table.read(None)[1::2].T)
    monkeypatch.setattr("hf_mixradix.heads.tree.digit_table.MIN_LOOKUP_ROWS", 1)
    queries = torch.randn(2, 1, width) / count
    assert_close(table(queries, slice(1, None, 2)), queries @ table.read(None)[1::2].T)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert_close(table.read(ids), expected)


def test_each_pass_takes_away_a_good_share_of_the_error():
    rows, stages = torch.randn(9000, 16, generator=torch.Generator().manual_seed(0)), 1 + torch.arange(9000) % 3
    errors = (DigitTable.fitted(rows.__getitem__, stages, rows).read(None) - rows).square().mean(1)
    one, two, three = (errors[stages == count].mean() for count in (1, 2, 3))
    assert three < 0.52 * two < 0.52**2 * one < 0.52**2 * 1.5


def test_a_wide_beam_finds_the_digits_that_brute_force_does():
    torch.manual_seed(0)
    centroids, points = torch.randn(2, 1, 256, 16), torch.randn(40, 1, 16)
    firsts = torch.cdist(points[:, 0], centroids[0, 0]).topk(8, largest=False).indices
    sums = centroids[0, 0, firsts, None] + centroids[1, 0]
    digits, residuals = digit_fitting._encode(points, torch.full((40,), 2), centroids, 8)
    assert_close(residuals.norm(dim=2)[:, 0], (points[:, None] - sums).norm(dim=3).amin((1, 2)))
    assert_close(residuals, points - centroids[0, 0, digits[:, 0].long()] - centroids[1, 0, digits[:, 1].long()])


@pytest.mark.parametrize("bits", [0.5, 1.3, 6])
def test_stages_follow_importance_and_keep_to_the_mean(bits):
    stages = allocate_stages(torch.linspace(-3, 3, 1000), bits)
    assert 2 * bits - 0.02 < stages.float().mean() <= 2 * bits
    assert stages.min() >= 1
    assert (stages.diff() >= 0).all()


@pytest.mark.parametrize("beam", [None, 30])
def test_the_search_finds_the_best_of_the_compressed_rows(heads, beam):
    head, small, features = heads
    exact = (tree_state(small.tree, features) @ small.tree.rows.read(None).T + small.tree.rows.bias).log_softmax(1)
    assert_close(small.log_probs(features), exact, atol=1e-4, rtol=1e-4)
    small.beam_width = beam
    found, small.beam_width = small.topk(features, 3), None
    assert not found.exact
    assert (found.labels == exact.topk(3).indices).float().mean() > 0.97
    assert_close(found.log_probs.diff(), exact.gather(1, found.labels).diff(), atol=1e-3, rtol=0)
    assert (found.labels[:, 0] == head.topk(features).labels[:, 0]).float().mean() > 0.97
    assert 7 not in found.labels


def test_masks_many_results_and_half_precision(heads):
    _, small, features = heads
    for mask in (torch.arange(COUNT) % 3 == 0, torch.arange(COUNT) % 500 == 0):
        best = small.log_probs(features, mask).argmax(1)
        assert (small.topk(features, mask=mask).labels[:, 0] == best).float().mean() > 0.98
    assert_close(small.topk(features[:3], 200).log_probs, small.log_probs(features[:3]).topk(200).values)
    half = copy.deepcopy(small).bfloat16()
    assert (half.topk(features, exact=True).labels == small.topk(features).labels).float().mean() > 0.97


def test_the_placement_is_kept_without_its_codes_and_its_damage_is_noticed(heads):
    head, small, features = heads
    assert "scorer.layout.codes" not in small.state_dict()
    assert torch.equal(small.digits(torch.arange(COUNT)), head.digits(torch.arange(COUNT)))
    for wrong in (0, -1, -5, 10**9):
        broken = copy.deepcopy(small)
        (children := broken.tree.placement.table(1))[children == 1] = wrong
        assert broken.index_state == "absent"
        assert broken.tree.layout.is_consistent()
    assert torch.equal(broken.topk(features).labels, small.topk(features, exact=True).labels)


def test_an_edit_to_one_row_is_noticed_though_rows_are_sketched_together(heads):
    small, features = copy.deepcopy(heads[1]), heads[2][:1]
    small.topk(features)
    small.tree.rows.bias[4000] += 100
    assert small.topk(features).labels == 4000
    small.tree.rows.bias[[4000, 4001]] = small.tree.rows.bias[[4001, 4000]]
    assert small.topk(features).labels == 4001


def test_the_size_is_as_planned(heads):
    head, small, _ = heads
    sizes = [sum(tensor.nbytes for tensor in one.state_dict().values()) for one in (head, small)]
    assert sizes[1] < 0.5 * sizes[0]
    assert sizes[1] == pytest.approx(compressed_bytes(head.plan, 3), rel=0.2)


def test_an_exported_beam_reads_the_digits(heads, tmp_path):
    small, features = copy.deepcopy(heads[1]), heads[2]
    small.beam_width = 8
    mr.export_onnx(small, path := tmp_path / "head.onnx", {"features": features[:1]}, top_k=2)
    log_probs, _ = onnxruntime.InferenceSession(path).run(None, {"features": features.numpy()})
    assert_close(torch.from_numpy(log_probs), small.topk(features, 2).log_probs, atol=1e-3, rtol=1e-3)
    assert path.stat().st_size < 4 * COUNT * WIDTH


def test_what_cannot_be_done_is_refused(heads):
    head, small, features = map(copy.deepcopy, heads)
    for call in (small.compress, lambda: small.train()(features, torch.arange(200))):
        with pytest.raises(ValueError, match="can only predict"):
            call()
    for bits in (0, 8, "2", float("nan")):
        with pytest.raises(ValueError, match="bits is"):
            head.compress(bits)
    with pytest.raises(ValueError, match="for trees"):
        mr.MixedRadixClassificationHead(8, 50, kind="chained").compress()
    with pytest.raises(ValueError, match="digit_sizes"):
        mr.MixedRadixClassificationHead(8, 50, quantized=True, digit_sizes=[[2, 10**9]])
    head.tree.rows.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        head.compress()
    small.tree.rows.starts[9] = 10**9
    with pytest.raises(ValueError, match="damaged"):
        small.eval().topk(features)


def test_a_bare_heads_state_loads_into_one_that_is_built_with_its_sizes(heads):
    _, small, features = heads
    with pytest.raises(ValueError, match="is of a compressed head"):
        mr.MixedRadixClassificationHead(WIDTH, COUNT).load_state_dict(small.state_dict())
    new = mr.MixedRadixClassificationHead(WIDTH, COUNT, quantized=True, digit_sizes=small.plan.options.digit_sizes)
    new.load_state_dict(small.state_dict())
    assert_close(tuple(new.topk(features, 5)), tuple(small.topk(features, 5)))
