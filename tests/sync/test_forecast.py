"""The expectation of the next step's backward passes."""

import random

from hvdrl.sync.forecast import Forecast


def test_any_short_cycle_is_learned():
    draw = random.Random(0)
    for _ in range(200):
        cycle, forecast = draw.choices("abc", k=draw.randint(1, 8)), Forecast()
        values = cycle * 24
        expected = [forecast.after(value) for value in values]
        assert expected[16:-1] == values[17:], cycle


def test_nothing_is_expected_before_four_equal_values_or_after_a_surprise():
    forecast = Forecast()
    assert [forecast.after(value) for value in "aaaaab"] == [None, None, None, "a", "a", None]
