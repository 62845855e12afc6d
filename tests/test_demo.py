"""The demo compares with a flat head that is worth comparing with. tests/cli runs the whole command."""

import torch

from hf_mixradix.demo.directions import learn_directions, smoothed_targets


def test_smoothed_targets_wrap_around_the_circle():
    targets = smoothed_targets(3)
    assert targets.argmax(1).tolist() == list(range(360))
    torch.testing.assert_close(targets.sum(1), torch.ones(360))
    torch.testing.assert_close(targets[0, 357], targets[0, 0] * torch.tensor(-0.5).exp())


def test_the_flat_head_learns_the_directions_too(capsys):
    torch.manual_seed(0)
    learn_directions(steps=1000)
    flat, chained = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (flat[0], chained[0]) == ("flat", "mixed-radix")
    assert float(flat[3].rstrip("%")) > 60  # Without smoothing it stays under 40, even after 3,000 steps.
    assert float(chained[3].rstrip("%")) > 60
