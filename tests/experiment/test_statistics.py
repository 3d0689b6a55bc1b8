"""The estimates are rliable's, and the intervals cover what they say."""

import numpy as np
import pytest

from hvdrl.experiment import statistics

# Six runs on three tasks. The expected values in the test below are those of rliable 1.2.0.
FIRST = np.array([[5, 1, 9], [7, 2, 9], [3, 2, 14], [8, 0, 11], [6, 4, 30], [2, 3, 10]], float)
SECOND = np.array([[4, 2, 8], [4, 1, 12], [9, 1, 7], [1, 0, 9], [3, 5, 6], [2, 1, 10]], float)


def test_the_estimates_are_rliables():
    assert statistics.estimate(FIRST.T).value == pytest.approx(5.6)
    assert statistics.improvement(FIRST.T, SECOND.T).value == pytest.approx(0.6898148148148148)
    assert statistics.profile(FIRST.T, np.array([0, 2, 8.5, 30])).value == pytest.approx(
        [17 / 18, 13 / 18, 6 / 18, 0]
    )


def test_cases_worked_out_by_hand():
    """Of 1 to 5 the middle is 2, 3 and 4. Winsorised, their variance is 1, and t with 2 degrees of freedom is 4.303."""
    assert statistics.estimate([np.array([1.0, 2, 3, 4, 5, 6, 20, 1000])]).value == 4.5
    reach = 4.303 / 0.6 / 5**0.5
    assert statistics.estimate([np.arange(1.0, 6)]) == pytest.approx((3, 3 - reach, 3 + reach), abs=1e-3)
    assert statistics.estimate([np.zeros(3), np.full(3, 8.0)]) == (4, 4, 4)
    for few in ([np.arange(4.0)], [np.arange(9.0), np.ones(1)], [np.arange(2.0)] * 9):
        assert np.isnan(statistics.estimate(few)[1:]).all()


def test_more_runs_of_a_task_give_it_no_more_weight():
    chance = np.random.default_rng(0)
    for _ in range(50):
        tasks = [chance.normal(size=chance.integers(1, 5)) + task for task in range(chance.integers(2, 5))]
        repeated = [np.tile(runs, chance.integers(1, 4)) for runs in tasks]
        assert statistics.estimate(repeated, False, 2).value == pytest.approx(
            statistics.estimate(tasks, False, 2).value
        )
        assert statistics.improvement(repeated, tasks).value == pytest.approx(0.5)


@pytest.mark.parametrize(("tasks", "runs"), [(1, 5), (1, 8), (2, 3), (4, 3)])
@pytest.mark.parametrize("kind", ["normal", "two modes"])
def test_the_interval_covers_the_true_value(tasks, runs, kind):
    chance, shape = np.random.default_rng(0), (tasks, 400, runs)
    noise = chance.normal(size=shape) + (chance.choice([-3, 3], shape) if kind == "two modes" else 0)
    _, low, high = statistics.estimate(
        noise + np.linspace(-1, 1, tasks)[:, None, None] * (tasks > 1), resamples=500
    )
    assert np.mean((low <= 0) & (high >= 0)) >= 0.92  # A share of 400 tries is uncertain by 0.011.


def test_a_few_wins_are_no_certainty():
    value, low, high = statistics.improvement([np.array([2.0, 3])], [np.array([0.0, 1])])
    assert (value, high, low < 0.5) == (1, 1, True)
    _, (low,), (high,) = statistics.profile([np.ones(5)], np.zeros(1))
    assert (low, high) == pytest.approx((0.025**0.2, 1))


def test_a_band_covers_what_all_runs_cover():
    long = np.arange(10_000.0)
    places, (middle, _, _) = statistics.band([[(long, long), (long[500:7000:7], long[500:7000:7] + 100)]])
    assert (places[0], places[-1], len(places)) == (500, 6996, 100)
    assert middle[1:-1] == pytest.approx(places[1:-1] + 50, abs=4)
