import math

import pytest
import torch
from torch.testing import assert_close

from hf_mixradix import Binning, MixedRadixClassificationHead


def test_angles_wrap_to_the_nearest_bin():
    angles = Binning(0, 360, 360, "circular")
    assert angles.to_labels([0.4, 0.6, 359.4, 359.6, -1, 720]).tolist() == [0, 1, 359, 0, 359, 0]
    assert angles.to_values(torch.tensor([0, 359])).tolist() == [0, 359]


def test_a_grid_round_trips_in_the_heads_order():
    grid = Binning([-1, 0], [1, math.tau], (161, 8), ("linear", "circular"))
    labels = torch.arange(161 * 8)
    assert torch.equal(grid.to_labels(grid.to_values(labels)), labels)
    assert grid.to_labels([-1 + 2 / 80, math.tau * 3 / 8]) == 2 * 8 + 3
    head, features = MixedRadixClassificationHead(4, **grid.head_options), torch.randn(1, 4)
    assert_close(head(features, torch.tensor([[2, 3]])).loss, head(features, torch.tensor([19])).loss)


@pytest.mark.parametrize("value", [1.001, -7.0, math.nan, math.inf])
def test_values_outside_the_range_are_refused(value):
    with pytest.raises(ValueError, match="finite and from -1.0 to 1.0"):
        Binning(-1, 1, 5).to_labels([0.0, value])


@pytest.mark.parametrize(
    "arguments", [(1, 0, 5), (0, math.inf, 5), (0, 1, 1), (0, 1, 5, "round"), ([0, 0, 0], 1, (2, 2))]
)
def test_bad_ranges_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        Binning(*arguments)


def test_bins_that_fp32_would_blur_come_back_in_fp64():
    seconds, labels = Binning(1.7e9, 1.7e9 + 3600, 3601), torch.arange(3601)
    assert torch.equal(seconds.to_values(labels), 1.7e9 + labels.double())
    assert Binning(0, 3600, 3601).to_values(labels).dtype == torch.float32
    with pytest.raises(ValueError, match="clamp it first"):
        seconds.to_labels([1.7e9 - 60])
