"""`head.distribution`, against enumerating every label."""

import pytest
import torch
from torch.distributions import Categorical, Distribution, kl_divergence
from torch.testing import assert_close

from hf_mixradix import MixedRadixClassificationHead as Head
from tests.helpers import KINDS, gradients, random_head, reference_log_probs

SHAPE = (5, 7)
X_MASK = torch.tensor([[True, False, True, True, True], [False, True, True, False, True]])
Y_MASK = (torch.arange(5)[:, None] + torch.arange(7)) % 3 > 0
ALL_MASK = torch.arange(70).view(2, 35) % 4 > 0


def expected_log_probs(head, features, case):
    scores = reference_log_probs(head, features)
    if case == "temperature":
        return (scores / 2).log_softmax(1)
    if case == "mask":
        return scores.masked_fill(~ALL_MASK, -torch.inf).log_softmax(1)
    if case == "components":
        grid = scores.view(2, *SHAPE)
        x = grid.logsumexp(2).masked_fill(~X_MASK, -torch.inf).log_softmax(1)
        return (x[..., None] + grid.masked_fill(~Y_MASK, -torch.inf).log_softmax(2)).flatten(1)
    return scores


OPTIONS = {
    "plain": {},
    "temperature": {"temperature": 2.0},
    "mask": {"mask": ALL_MASK},
    "components": {"mask": [X_MASK, lambda chosen: Y_MASK[chosen[..., 0]]]},
}
CASES = [(kind, case) for kind in KINDS for case in OPTIONS if (kind, case) != ("tree", "components")]


@pytest.mark.parametrize(("kind", "case"), CASES)
def test_everything_agrees_with_enumeration(kind, case):
    head = random_head(None, kind=kind, label_shape=SHAPE)
    features = torch.randn(2, 16)
    distribution = head.distribution(features, **OPTIONS[case])
    expected = expected_log_probs(head, features, case)
    assert isinstance(distribution, Distribution)
    assert_close(distribution.log_prob(torch.arange(35)[:, None]).T, expected, atol=1e-4, rtol=1e-4)
    assert_close(distribution.logits, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(distribution.mode, expected.argmax(1))

    samples = distribution.sample((20_000,))
    frequencies = torch.stack([column.bincount(minlength=35) for column in samples.T]) / 20_000
    assert_close(frequencies, expected.exp(), atol=0.012, rtol=0)
    assert not frequencies[expected.isinf()].any()
    assert distribution.sample().shape == (2,)
    assert distribution.log_prob(distribution.sample()).isfinite().all()

    entropy = Categorical(logits=expected).entropy()
    assert_close(distribution.entropy(), entropy, atol=1e-4, rtol=1e-4)
    assert_close(distribution.entropy(num_samples=4000), entropy, atol=0.03, rtol=0)
    assert all(grad.isfinite().all() for grad in gradients(head, distribution.entropy().sum()))

    other = random_head(None, kind="chained", label_shape=SHAPE).distribution(features)
    divergence = kl_divergence(Categorical(logits=expected), Categorical(logits=other.logits))
    assert_close(kl_divergence(distribution, other), divergence, atol=1e-4, rtol=1e-4)
    assert_close(distribution.kl(other, num_samples=8000), divergence, atol=0.06, rtol=0)
    if "mask" in OPTIONS[case]:
        assert kl_divergence(other, distribution).isinf().all()
        scores, top = head.topk(features, 30, **OPTIONS[case])
        assert_close(scores, expected.topk(30).values, atol=1e-4, rtol=1e-4)
        assert_close(scores, expected.gather(1, top), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("quantity", ["entropy", "kl"])
def test_estimates_have_the_right_gradient(quantity):
    head = random_head(36, label_order="linear")
    other = random_head(36, label_order="linear")
    features = torch.randn(1, 16)
    with torch.no_grad():
        head.scorer.moves.mul_(3)

    def gradient(features, num_samples):
        distribution = head.distribution(features)
        if quantity == "entropy":
            value = distribution.entropy(num_samples)
        else:
            value = distribution.kl(other.distribution(features), num_samples)
        return torch.cat([grad.flatten() for grad in gradients(head, value.mean())])

    exact = gradient(features, None)
    estimate = gradient(features.expand(10_000, -1), 4)
    assert (estimate - exact).norm() < 0.05 * exact.norm()


def test_a_trillion_actions_with_masks():
    head = Head(16, label_shape=(1000,) * 4)
    features = torch.randn(3, 16)
    mask = [None, lambda chosen: torch.arange(1000) >= chosen[..., :1], None, torch.arange(1000) == 7]
    distribution = head.distribution(features, mask=mask, temperature=0.5)
    actions = distribution.sample((20,))
    assert (actions // 10**6 % 1000 >= actions // 10**9).all()
    assert (actions % 1000 == 7).all()
    assert distribution.log_prob(actions).isfinite().all()
    assert distribution.log_prob(actions + 1).isinf().all()
    scores, top = head.topk(features, 3, mask=mask)
    assert_close(scores.T, head.distribution(features, mask=mask).log_prob(top.T))
    assert 15 < head.distribution(features).entropy().min() < 27.7  # log(10^12)
    assert head.distribution(features).mode.shape == (3,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": torch.zeros(35, dtype=torch.bool)}, "leaves no action"),
        ({"mask": [None, torch.zeros(7, dtype=torch.bool)]}, "no value for component 1"),
        ({"mask": torch.ones(34, dtype=torch.bool)}, "shape"),
        ({"mask": torch.ones(35)}, "bool"),
        ({"mask": [None]}, "2 components"),
        ({"temperature": 0.0}, "temperature"),
    ],
)
def test_bad_masks_and_temperatures(options, message):
    with pytest.raises(ValueError, match=message):
        Head(16, label_shape=SHAPE).distribution(torch.randn(2, 16), **options).sample()


def test_bad_values():
    head = Head(16, label_shape=SHAPE)
    with pytest.raises(ValueError, match="NaN"):
        head.distribution(torch.full((2, 16), torch.nan))
    with pytest.raises(ValueError, match="holds 35"):
        head.distribution(torch.randn(16)).log_prob(torch.tensor(35))


@pytest.mark.parametrize(("kind", "case"), [pair for pair in CASES if pair[0] != "tree"])
def test_nothing_is_read_back_from_the_device(kind, case):
    # Tensors on the meta device have no values, so any operation that would wait for a GPU's raises an error.
    head = Head(16, kind=kind, label_shape=SHAPE, label_order="linear", neighbour_smoothing=0.1).to("meta")
    features = torch.empty(2, 16, device="meta")
    options = OPTIONS[case]
    if case == "components":
        y_mask = Y_MASK.to("meta")
        options = {"mask": [X_MASK, lambda chosen: y_mask[chosen[..., 0]]]}
    policy = head.distribution(features, **options)
    assert policy.log_prob(policy.sample((3,))).shape == (3, 2)
    loss = policy.log_prob(policy.sample()).sum() + policy.entropy().sum() + head(features, policy.mode).loss
    loss.backward()
    assert head.scorer.weight.grad.is_meta


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["chained", "independent"])
def test_a_distribution_that_was_kept_over_a_step_is_refused(kind, fused):
    head = Head(8, 360, kind=kind, label_order="circular")
    features = torch.randn(4, 8)
    old = head.distribution(features)
    actions = old.sample()
    old.log_prob(actions).sum().backward()
    torch.optim.Adam(head.parameters(), fused=fused).step()
    new = head.distribution(features)
    for use in (old.sample, old.entropy, lambda: old.log_prob(actions), lambda: old.probs, lambda: new.kl(old)):
        with pytest.raises(ValueError, match="weights have changed"):
            use()


def test_a_subclass_of_parameter_keeps_the_kernels_and_the_check_for_edits():
    class Subclass(torch.nn.Parameter):
        pass

    head = Head(8, 360, label_order="circular")
    features = torch.randn(4, 8)
    for parameter in head.parameters():
        parameter.__class__ = Subclass
    assert head.scorer.compiled(head.scorer, features) is not None
    distribution = head.distribution(features)
    with torch.no_grad():
        head.scorer.weight.add_(1)
    with pytest.raises(ValueError, match="weights have changed"):
        distribution.sample()


def test_component_masks_compile_to_one_graph():
    head = random_head(None, kind="chained", label_shape=SHAPE)
    features = torch.randn(2, 16)

    def log_probs(features):
        return head.distribution(features, **OPTIONS["components"]).log_prob(torch.arange(35)[:, None])

    compiled = torch.compile(log_probs, fullgraph=True, backend="eager")
    assert_close(compiled(features), log_probs(features))
