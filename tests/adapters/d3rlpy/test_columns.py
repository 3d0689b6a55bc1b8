"""Rows are gathered from many episodes without a second copy of wide data."""

import tracemalloc

import numpy as np
import pytest

from hvdrl.adapters.d3rlpy.columns import Column


@pytest.mark.parametrize("width", [3, 4096])
@pytest.mark.parametrize("one_array", [False, True])
def test_rows_are_right_and_images_are_not_copied(width, one_array):
    whole = np.random.default_rng(0).integers(255, size=(900, width), dtype=np.uint8)
    episodes = [part if one_array else part.copy() for part in np.split(whole, [100, 350])]
    tracemalloc.start()
    column = Column(episodes)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40_000  # The wide array is 3.7 MB.
    taken = column.take(np.array([2, 0, 1]), np.array([549, 0, 7]))
    assert np.array_equal(taken, whole[[899, 0, 107]])
