"""The rotary chain over ordered labels."""

import dataclasses

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from hf_mixradix import export_onnx
from tests.helpers import reference_log_probs


def plain_chain(*args, **options):
    """A head as format 1 has it."""
    head = Head(*args, **options)
    head.scorer.plan = dataclasses.replace(head.plan, plain_chain=True)
    with torch.no_grad():
        head.scorer.reset_parameters()
    head.prepare_to_save()
    return head


@pytest.mark.parametrize("radices", [(2, 2, 2, 3, 3, 5), (18, 20)])
def test_an_untrained_head_reads_every_direction_from_the_lowest_frequency(radices):
    head = Head(2, 360, label_order="circular", radices=radices)
    head.scorer.projection.data.zero_()[[0, 16]] = torch.eye(2)
    angles = (torch.arange(360) - 179.5).deg2rad()
    found = head.topk(1e4 * torch.stack([angles.cos(), angles.sin()], dim=1)).labels[:, 0]
    assert torch.equal(found, torch.arange(360))


@pytest.mark.parametrize(("slot", "cycles"), [(2, 3), (8, 10), (15, 32)])
def test_a_small_coefficient_starts_as_its_sinusoid_over_the_labels(slot, cycles):
    """The digits' means over their labels add up to the sinusoid, whatever its frequency."""
    head = Head(1, 360, label_order="circular", radices=(3, 4, 5, 6))
    head.scorer.projection.data.zero_()[slot] = 1
    log_probs = head.log_probs(torch.tensor([[0.01]]))[0]
    expected = (cycles * (torch.arange(360) - 179.5).deg2rad()).cos()
    assert torch.corrcoef(torch.stack([log_probs, expected]))[0, 1] > 0.9999


def test_it_learns_directions_sooner_than_a_plain_chain():
    def accuracy(head):
        optimizer = torch.optim.AdamW(head.parameters(), 0.03)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 150)
        for labels in torch.randint(360, (150, 64)):
            head(features[labels], labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return (head.topk(features).labels[:, 0] == torch.arange(360)).float().mean()

    angles = torch.arange(360).deg2rad()
    features = nn.Linear(2, 16)(4 * torch.stack([angles.cos(), angles.sin()], dim=1)).detach()
    rotary = accuracy(Head(16, 360, label_order="circular"))
    plain = accuracy(plain_chain(16, 360, label_order="circular"))
    assert rotary > plain + 0.15


def test_a_head_takes_the_form_of_the_weights_that_it_loads():
    head = Head(16, 30, label_order="linear")
    features = torch.randn(4, 16)
    for source in (plain_chain(16, 30, label_order="linear"), Head(16, 30, label_order="linear")):
        head.topk(features)
        head.load_state_dict(source.state_dict())
        assert head.plan.rotary == source.plan.rotary
        assert_close(head.log_probs(features), reference_log_probs(source, features))
        assert torch.equal(head.topk(features, 3).labels, source.topk(features, 3).labels)
    with pytest.raises(ValueError, match="another kind"):
        Head(16, 30, kind="chained", placement="positional").load_state_dict(head.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"num_labels": 2},
        {"num_labels": 10**18},
        {"num_labels": 9, "rank": 3},
        {"label_shape": (2,) * 40},
        {"label_shape": (2, 3)},
    ],
)
def test_any_size_starts_finite(options):
    head = Head(16, label_order="linear", **options)
    assert head(torch.randn(2, 16), torch.tensor([0, head.num_labels - 1])).loss.isfinite()


def test_exported_and_compiled_graphs_agree_with_the_kernel(tmp_path):
    head = Head(16, 77, label_order="linear", radices=(9, 9)).eval()
    features = torch.randn(5, 16)
    export_onnx(head, tmp_path / "head.onnx", {"features": features[:1]}, top_k=3)
    arrays = onnxruntime.InferenceSession(tmp_path / "head.onnx").run(None, {"features": features.numpy()})
    compiled = torch.compile(lambda x: head.topk(x, 3), fullgraph=True, backend="eager")
    for found in (map(torch.from_numpy, arrays), compiled(features)):
        assert_close(tuple(found), tuple(head.topk(features, 3)), atol=1e-4, rtol=1e-4)
