"""The corner stage's geometry."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from gatrack_model.networks.fast import corners
from gatrack_model.networks.operators import poolers

places, sizes = st.floats(-20, 100), st.floats(4, 90)


@given(places, places, sizes, sizes)
def test_pooling_gives_each_cell_the_mean_of_the_bilinear_surface(x, y, width, height):
    grid = torch.randn(1, 10, 10, 3, generator=torch.Generator().manual_seed(0))
    _, pool = poolers(torch.tensor([[x, y, width, height]]), 4, 80, [(16, 4), (8, 0.5)])
    pooled = pool(grid)
    fractions = (torch.arange(256) + 0.5) / 256 - 0.5
    pixels = torch.meshgrid(x + width * fractions, y + height * fractions, indexing="xy")
    points = (torch.stack(pixels, -1)[None] - 0.5) / 8 / 9 * 2 - 1
    surface = functional.grid_sample(grid.permute(0, 3, 1, 2), points, align_corners=True)
    expected = functional.avg_pool2d(surface, 64).flatten(2).mT
    torch.testing.assert_close(pooled, expected, rtol=0, atol=2e-3)


def test_peaks_in_the_heatmaps_become_the_corners():
    # The region is 120 by 68 px, from (40, 26), so a cell is 7.5 by 4.25 px.
    box, heatmaps = torch.tensor([[100.0, 60, 80, 40]]), torch.zeros(1, 2, 16, 16)
    assert torch.equal(corners._at_corners(box, heatmaps.flatten(2)), box)
    heatmaps[0, 0, 5, 1] = heatmaps[0, 1, 13, 11] = 50
    [[x, y, width, height]] = corners._at_corners(box, heatmaps.flatten(2)).tolist()
    assert (x - width / 2, y - height / 2) == pytest.approx((51.25, 49.4), abs=1)
    assert (x + width / 2, y + height / 2) == pytest.approx((126.25, 83.4), abs=1)
